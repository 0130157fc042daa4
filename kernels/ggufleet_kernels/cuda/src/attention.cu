// Causal flash attention over pages.
//
// A block takes one task and one KV head. Its query rows are the task's tokens times the query
// heads that share that KV head, so keys and values are read once for them all.
//
// A step with a prompt in it is bound by the tensor cores: a task has 64 rows, 16 to a warp. A step
// that is all DECODING is bound by memory or, when it is small, by latency: a task is one token,
// the warps divide its keys and then its values, and a long sequence has a task for each segment.
// Both do the same arithmetic on each element (see softmax.cuh).
//
// Defines: DECODING, SEGMENT, RESIDENT, USE_WGMMA, and those of kv_ring.cuh and activations.cuh
#include "activations.cuh"
#include "kv_ring.cuh"
#include "mma.cuh"
#include "wgmma.cuh"

constexpr int THREADS = 128, GROUP = HEADS / KV_HEADS;
constexpr int HALVES = DECODING && GROUP <= 8 ? 1 : 2;
constexpr int COLUMNS =
    DECODING ? round_up(HEAD_SIZE, 64) / 4 : HEAD_SIZE;  // of values, for a warp
static_assert(RING_BYTES + !DECODING * TILE_BYTES <= SHARED_BYTES && (!DECODING || GROUP <= 16));

using Result = Mixture<HALVES, COLUMNS>;
using Weights = uint4[KEYS / 16];

inline int first_index() { return DECODING ? 0 : warp() * 16; }  // of a warp's rows
inline int first_column() { return DECODING ? warp() * COLUMNS : 0; }

// What a row stands for. Spare rows repeat the last real one.
struct Row {
  bool real;
  int token, head;  // the token counts from the task's first

  Row(const AttentionTask& task, int kv_head, int wanted) {
    const int index = min(wanted, task.rows * GROUP - 1);
    real = index == wanted, token = index / GROUP, head = kv_head * GROUP + index % GROUP;
  }
  static int of_lane(int r) { return first_index() + lane() / 4 + 8 * r; }
  const half* query(const half* queries, const AttentionTask& task) const {
    return queries + u64(task.row + token) * Q_SIZE + head * HEAD_SIZE;
  }
};

#if DECODING
// Straight into registers, which is the shortest way.
struct Queries {
  uint4 fragments[HEAD_SIZE / 16];

  Queries(const half* queries, const AttentionTask& task, int kv_head, u8*) {
    auto pair = [&](int r, int at) {
      return r < HALVES
                 ? load_fresh<half2>(Row(task, kv_head, Row::of_lane(r)).query(queries, task) + at +
                                     column_of(0))
                 : 0;
    };
#pragma unroll
    for (int at = 0; at < HEAD_SIZE; at += 16)
      fragments[at / 16] = {pair(0, at), pair(1, at), pair(0, at + 8), pair(1, at + 8)};
  }
  uint4 fragment(int step) const { return fragments[step]; }
};
#else
// In shared memory, and read again for every tile. That spares registers, and ptxas 13.0 has been
// seen to overwrite a wgmma operand that stays in registers across a loop.
struct Queries {
  u32 address;

  Queries(const half* queries, const AttentionTask& task, int kv_head, u8* tile) {
    const int index = first_index() + lane() % 16, first = lane() / 16 * 8;
    const half* query = Row(task, kv_head, index).query(queries, task) + first;
    u8* to = tile + in_tile(index, first);
#pragma unroll
    for (int at = 0; at < HEAD_SIZE; at += 16)
      store(to + in_tile(0, at), load_fresh<uint4>(query + at));
    address = shared_address(to);
  }
  uint4 fragment(int step) const { return load_matrices(address + in_tile(0, step * 16)); }
};
#endif

// Scores for COUNT keys from `first`.
template <int COUNT>
void score_keys(float* scores, const Queries& q, u32 tile, int first) {
  tile += in_tile(first + lane() % 8 + lane() / 16 * 8, lane() & 8);
#pragma unroll
  for (int step = 0; step < HEAD_SIZE / 16; ++step) {
    const uint4 a = q.fragment(step);
#pragma unroll
    for (int key = 0; key < COUNT; key += 16) {
      const uint4 k = load_matrices(tile + in_tile(key, step * 16));
      mma(scores + key / 2, a, k.x, k.y);
      mma(scores + key / 2 + 4, a, k.z, k.w);
    }
  }
}

inline void score(Scores& scores, const Queries& q, u32 tile) {
  if constexpr (DECODING) {
    __shared__ float4 exchange[KEYS / 8][32];
    float4 mine[2] = {};
    score_keys<16>(&mine[0].x, q, tile, warp() * 16);
    exchange[2 * warp()][lane()] = mine[0], exchange[2 * warp() + 1][lane()] = mine[1];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < KEYS / 8; ++i) store(scores + 4 * i, exchange[i][lane()]);
  } else if constexpr (USE_WGMMA) {
    uint4 a[HEAD_SIZE / 16];
#pragma unroll
    for (int step = 0; step < HEAD_SIZE / 16; ++step) a[step] = q.fragment(step);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < HEAD_SIZE / 16; ++step)
      wgmma<KEYS>(scores, a[step],
                  operand(tile + in_tile(0, step * 16), BLOCK_BYTES, EIGHT_KEYS_BYTES));
    wgmma_commit(), wgmma_wait<0>(), pin(scores);
  } else {
    score_keys<KEYS>(scores, q, tile, 0);
  }
}

template <class Sums>
void accumulate(Sums& sums, const Weights& weights, u32 tile) {
  if constexpr (USE_WGMMA) {
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step)
      wgmma<COLUMNS, true>(sums, weights[step],
                           operand(tile + in_tile(step * 16, 0), EIGHT_KEYS_BYTES, BLOCK_BYTES));
    wgmma_commit(), wgmma_wait<0>(), pin(sums);
  } else {
    tile += in_tile(lane() % 16, first_column() + lane() / 16 * 8);
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step)
#pragma unroll
      for (int column = 0; column < COLUMNS; column += 16) {
        if (HEAD_SIZE % 64 && first_column() + column >= HEAD_SIZE) break;
        const uint4 v = load_matrices_transposed(tile + in_tile(step * 16, column));
        mma(sums + column / 2, weights[step], v.x, v.y);
        mma(sums + column / 2 + 4, weights[step], v.z, v.w);
      }
  }
}

// One segment of one query head, when a token's segments are shared out among blocks.
struct alignas(16) Part {
  float values[HEAD_SIZE];
  float peak, sum;
};

// Folds the parts of one token's heads, once every block has stored its own.
inline void merge(half* out, const Part* parts, const AttentionTask& task, int kv_head) {
  for (int at = threadIdx.x * 4; at < GROUP * HEAD_SIZE; at += THREADS * 4) {
    const Part* first = parts + u64(task.first_part) * HEADS + kv_head * GROUP + at / HEAD_SIZE;
    Softmax softmax;
    float4 total = {};
    constexpr int BATCH = 12;  // loads in flight
    for (int i = 0; i < task.parts; i += BATCH) {
      float2 stats[BATCH];
      float4 values[BATCH];
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        const Part* part = first + min(i + j, task.parts - 1) * HEADS;
        stats[j] = load_fresh<float2>(&part->peak),
        values[j] = load_fresh<float4>(part->values + at % HEAD_SIZE);
      }
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        const float2 w = softmax.fold({i + j < task.parts ? stats[j].x : -INFINITY, stats[j].y});
        total = {Softmax::blend(total.x, values[j].x, w), Softmax::blend(total.y, values[j].y, w),
                 Softmax::blend(total.z, values[j].z, w), Softmax::blend(total.w, values[j].w, w)};
      }
    }
    store(out + tiled(task.row, kv_head * GROUP * HEAD_SIZE + at),
          to_half4(total * (1 / softmax.sum)));
  }
}

inline Result attend(const AttentionTask& task, const half* queries, Ring& ring) {
  const Queries q(queries, task, ring.kv_head, ring.memory + RING_BYTES);
  auto position = [&](int r) {
    return task.position + Row(task, ring.kv_head, Row::of_lane(r)).token;
  };
  const int positions[] = {position(0), position(1)};

  Result total;
  for (int key = ring.key_begin; key < task.key_end;) {
    Result segment;
#pragma unroll 1
    for (const int end = min(task.key_end, (key / SEGMENT + 1) * SEGMENT); key < end; key += KEYS) {
      alignas(16) Scores scores = {};
      Weights weights;
      score(scores, q, ring.take());
      if (key + KEYS > task.position || WINDOW && key + WINDOW < task.position + task.rows)
        mask(scores, key, positions);
      segment.weigh(scores, weights);
      accumulate(segment.values, weights, ring.take());
    }
    total.fold(segment);
  }
  return total;
}

inline void write(const Result& result, const AttentionTask& task, int kv_head, half* out,
                  Part* parts) {
#pragma unroll
  for (int r = 0; r < HALVES; ++r) {
    const Row row(task, kv_head, Row::of_lane(r));
    if (!row.real) continue;
    Part* part = parts + u64(task.first_part + task.key_begin / SEGMENT) * HEADS + row.head;
    if (task.parts > 1 && first_column() + column_of(0) == 0)
      store(&part->peak, float2{result.softmax[r].peak, result.softmax[r].sum});
    const float inverse = 1 / result.softmax[r].sum;
#pragma unroll
    for (int i = 2 * r; i < COLUMNS / 2; i += 4) {
      const int column = first_column() + column_of(i);
      const float2 v = {result.values[i], result.values[i + 1]};
      if (HEAD_SIZE % 64 && column >= HEAD_SIZE) break;
      if (task.parts > 1) store(part->values + column, v);
      else
        store(out + tiled(task.row + row.token, row.head * HEAD_SIZE + column),
              to_half2(v.x * inverse, v.y * inverse));
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    attention(const Step* step, const half* queries, const Page* cache, half* out, Part* parts,
              u32* counters, const Page** progress) {
  extern __shared__ __align__(128) u8 memory[];
  // A step with prompts may take seconds, so the host is shown which layer it has reached.
  if (!DECODING && blockIdx.x == 0 && threadIdx.x == 0) *progress = cache;

  // Tasks come longest first. Dealing them back and forth evens out the blocks' loads.
  for (int round = 0;; ++round) {
    const int unit = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (unit >= step->tasks(CACHE_GROUP) * KV_HEADS) return;
    const AttentionTask task = step->task(CACHE_GROUP, unit / KV_HEADS);
    const int kv_head = unit % KV_HEADS;
    const int oldest = WINDOW ? max(0, task.position - WINDOW + 1) : 0;
    Ring ring = {memory,
                 cache,
                 step->pages() + task.pages,
                 kv_head,
                 max(task.key_begin, oldest / KEYS * KEYS),
                 task.key_end,
                 oldest};

    __syncthreads();  // the last task's tiles have been read
    // Keys from earlier steps can be on their way before this step's have been written.
    if (!DECODING || ring.key_begin + Ring::KEYS_AHEAD > task.position) wait_for_previous_kernel();
    ring.start();
    wait_for_previous_kernel();
    let_next_kernel_start();

    write(attend(task, queries, ring), task, kv_head, out, parts);
    if (task.parts > 1 &&
        last_to_arrive<THREADS>(counters + task.first_part * KV_HEADS + kv_head, task.parts))
      merge(out, parts, task, kv_head);
  }
}
