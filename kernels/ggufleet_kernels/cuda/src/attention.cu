// Causal flash attention over pages, for a block of four warps.
//
// A step with a prompt in it is bound by the tensor cores: a task has 64 rows, 16 to a warp. A step
// that is all DECODING is bound by memory or, when it is small, by latency: a task is one token,
// and is NARROW: the warps share its rows, and divide its keys and then its values. Heads of
// several slices always go that way, as one warp's registers cannot hold their results. All do the
// same arithmetic on each element (see softmax.cuh).
//
// Defines: DECODING, FEW_TASKS (the most that go to attention_few.cuh), RESIDENT, USE_WGMMA,
// SHARED_BYTES, and those of kv_ring.cuh and attention_rows.cuh
#include "attention_rows.cuh"
#include "kv_ring.cuh"
#include "mma.cuh"
#include "wgmma.cuh"
#if FEW_TASKS
#include "attention_few.cuh"
#endif

constexpr int THREADS = 128;
constexpr bool NARROW = DECODING || SLICES > 1;
constexpr int LANE_ROWS = DECODING && GROUP <= 8 ? 1 : 2;
constexpr int COLUMNS = NARROW ? round_up(SLICE, 64) / 4 : SLICE;  // of a slice, for a warp
static_assert(!NARROW || GROUP <= 16);

using Result = WeightedValues<LANE_ROWS, SLICES * COLUMNS>;

inline int first_index() { return NARROW ? 0 : warp() * 16; }  // of a warp's rows
inline int lane_index(int r) { return first_index() + lane() / 4 + 8 * r; }
inline int first_column() { return NARROW ? warp() * COLUMNS : 0; }

#if DECODING && HEAD_SIZE <= 256
using Queries = TokenQueries<LANE_ROWS>;
#else
// In shared memory, and read again for every tile. That spares registers, and ptxas 13.0 has been
// seen to overwrite a wgmma operand that stays in registers across a loop.
struct Queries {
  static constexpr int ROWS = NARROW ? 16 : 64, BYTES = ROWS * HEAD_SIZE * sizeof(half);
  u32 address;

  // Warps that share rows each store a quarter of them. The ring's barrier comes before any use.
  Queries(const half* queries, const Work& work, u8* tile) {
    const int index = first_index() + lane() % 16, first = lane() / 16 * 8;
    const int mine = NARROW ? warp() * 16 : 0;
    const half* query = Row(work, index).query(queries, work) + first + mine;
    u8* to = tile + in_tile(index, first);
#pragma unroll
    for (int at = 0; at < HEAD_SIZE; at += NARROW ? 64 : 16)
      store(to + in_tile(0, mine) + in_tile(at / SLICE * ROWS, at % SLICE),
            load_fresh<uint4>(query + at));
    address = shared_address(to);
  }
  uint4 fragment(int slice, int step) const {
    return load_matrices(address + in_tile(slice * ROWS, step * 16));
  }
};
#endif
static_assert(RING_BYTES + Queries::BYTES <= SHARED_BYTES);

// Scores for COUNT keys from `first`.
template <int COUNT>
void score_keys(float* scores, const Queries& q, Ring& ring, int first) {
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    const u32 tile = ring.take() + in_tile(first + lane() % 8 + lane() / 16 * 8, lane() & 8);
#pragma unroll
    for (int step = 0; step < SLICE / 16; ++step) {
      const uint4 a = q.fragment(slice, step);
#pragma unroll
      for (int key = 0; key < COUNT; key += 16) {
        const uint4 k = load_matrices(tile + in_tile(key, step * 16));
        mma(scores + key / 2, a, k.x, k.y);
        mma(scores + key / 2 + 4, a, k.z, k.w);
      }
    }
  }
}

inline void score(Scores& scores, const Queries& q, Ring& ring) {
  if constexpr (NARROW) {
    __shared__ float4 exchange[KEYS / 8][32];
    float4 mine[2] = {};
    score_keys<16>(&mine[0].x, q, ring, warp() * 16);
    exchange[2 * warp()][lane()] = mine[0], exchange[2 * warp() + 1][lane()] = mine[1];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < KEYS / 8; ++i) store(scores + 4 * i, exchange[i][lane()]);
  } else if constexpr (USE_WGMMA) {
    const u32 tile = ring.take();
    uint4 a[SLICE / 16];
#pragma unroll
    for (int step = 0; step < SLICE / 16; ++step) a[step] = q.fragment(0, step);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < SLICE / 16; ++step)
      wgmma<KEYS>(scores, a[step],
                  operand(tile + in_tile(0, step * 16), BLOCK_BYTES, EIGHT_KEYS_BYTES));
    wgmma_commit(), wgmma_wait<0>(), pin(scores);
  } else {
    score_keys<KEYS>(scores, q, ring, 0);
  }
}

template <class Sums>
void accumulate(Sums& sums, const Weights& weights, Ring& ring) {
  if constexpr (USE_WGMMA) {
    const u32 tile = ring.take();
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step)
      wgmma<COLUMNS, true>(sums, weights[step],
                           operand(tile + in_tile(step * 16, 0), EIGHT_KEYS_BYTES, BLOCK_BYTES));
    wgmma_commit(), wgmma_wait<0>(), pin(sums);
  } else {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      const u32 tile = ring.take() + in_tile(lane() % 16, first_column() + lane() / 16 * 8);
#pragma unroll
      for (int step = 0; step < KEYS / 16; ++step)
#pragma unroll
        for (int column = 0; column < COLUMNS; column += 16) {
          if (SLICE % 64 && first_column() + column >= SLICE) break;
          const uint4 v = load_matrices_transposed(tile + in_tile(step * 16, column));
          float* to = sums + (slice * COLUMNS + column) / 2;
          mma(to, weights[step], v.x, v.y);
          mma(to + 4, weights[step], v.z, v.w);
        }
    }
  }
}

inline Result attend(const Work& work, const Attended& attended, Ring& ring) {
  const Queries q(attended.queries, work, ring.memory + RING_BYTES);
  auto position = [&](int r) { return work.position + Row(work, lane_index(r)).token; };
  const int positions[] = {position(0), position(1)};

  Result total;
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) total.softmax[r] = attended.opening(work, lane_index(r));
  for (int key = work.first_tile(); key < work.key_end;) {
    Result segment;
#pragma unroll 1
    for (const int end = min(work.key_end, (key / SEGMENT + 1) * SEGMENT); key < end; key += KEYS) {
      alignas(16) Scores scores = {};
      Weights weights;
      score(scores, q, ring);
      if (work.needs_mask(key)) mask(scores, key, positions);
      segment.weigh(scores, weights);
      accumulate(segment.values, weights, ring);
    }
    total.fold(segment.softmax, segment.values);
  }
  return total;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    attention(const Step* step, const Page* cache, const Page** progress, Attended attended,
              Part* handed) {
  extern __shared__ __align__(128) u8 memory[];
#if FEW_TASKS
  if (step->tasks(CACHE_GROUP) <= FEW_TASKS) {
    attended.parts = handed;
    return few::run(step, cache, {attended}, memory);
  }
#endif
  // A step with prompts may take seconds, so the host is shown which layer it has reached.
  if (!DECODING && blockIdx.x == 0 && threadIdx.x == 0) *progress = cache;

  Arrivals arrivals = Arrivals::start();
  for (int round = 0;; ++round) {
    Work work = Work::of_round(step, round);
    if (!work.rows) return;
    if (DECODING) work.rows = 1;  // which the compiler cannot know
    const int* pages = step->pages() + work.pages;
    Ring ring = {arrivals,          memory,       cache,        pages, work.kv_head,
                 work.first_tile(), work.key_end, work.oldest()};

    __syncthreads();  // the last task's tiles have been read
    // Keys from earlier steps can be on their way before this step's have been written.
    if (!DECODING || ring.key_begin + Ring::KEYS_AHEAD > work.position) wait_for_previous_kernel();
    ring.start();
    wait_for_previous_kernel();
    let_next_kernel_start();

    const Result result = attend(work, attended, ring);
    auto column = [](int i) {
      return i / (COLUMNS / 2) * SLICE + first_column() + column_of(i % (COLUMNS / 2));
    };
    if (work.parts > 1) {
      attended.write_part(result, work, lane_index(0), column);
      attended.merge_if_last<THREADS>(work);
    } else {
      attended.write(result, work, lane_index(0), column);
    }
  }
}
