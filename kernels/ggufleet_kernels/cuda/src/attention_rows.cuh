// What the attention kernels do with a task's query rows: find them, and write their results.
//
// A block takes one task and one KV head. Its rows are the task's tokens times the query heads that
// share that KV head, so keys and values are read once for them all. With split-KV each segment of
// keys is a task of its own, and the last block to finish merges their parts.
//
// Defines: SEGMENT, SINKS, and those of heads.cuh, softmax.cuh and activations.cuh
#pragma once
#include "activations.cuh"
#include "heads.cuh"
#include "softmax.cuh"

constexpr int GROUP = HEADS / KV_HEADS;

struct Work : AttentionTask {
  int kv_head;

  // A block's work in one round, with no rows when there is none left. Tasks come longest first,
  // and dealing them back and forth evens out the blocks' loads.
  static Work of_round(const Step* step, int round) {
    const int unit = round * gridDim.x + seat(round);
    if (unit >= step->tasks(CACHE_GROUP) * KV_HEADS) return {};
    return {step->task(CACHE_GROUP, unit / KV_HEADS), unit % KV_HEADS};
  }
  static u32 seat(int round) { return round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x; }
  // How many this block has work in.
  static int rounds(const Step* step) {
    const u32 units = step->tasks(CACHE_GROUP) * KV_HEADS, whole = units / gridDim.x;
    return whole + (seat(whole) < units % gridDim.x);
  }

  // The first key in the first row's window. Pages before its own may belong to others by now.
  int oldest() const { return WINDOW ? max(0, position - WINDOW + 1) : 0; }
  int first_tile() const { return key_begin & -KEYS; }  // as a key
  bool needs_mask(int tile) const {
    return tile + KEYS > position || WINDOW && tile + WINDOW < position + rows;
  }
};

// What a row stands for. Spare rows repeat the last real one.
struct Row {
  bool real;
  int token, head;  // the token counts from the task's first

  Row(const Work& work, int wanted) {
    const u32 index = min(wanted, work.rows * GROUP - 1);
    real = index == wanted, token = index / GROUP, head = work.kv_head * GROUP + index % GROUP;
  }
  const half* query(const half* queries, const Work& work) const {
    return queries + u64(work.row + token) * Q_STRIDE + head * HEAD_SIZE;
  }
};

// One segment's result for one row. A task's are [segment][token][head].
struct alignas(16) Part {
  float values[HEAD_SIZE];
  float peak, sum;
};

struct Attended {
  const half* queries;
  const float* sinks;
  half* out;
  Part* parts;
  u32* counters;

  // A row's softmax before its first key.
  Softmax opening(const Row& row) const {
    if (!SINKS) return {};
    return {load_constant<float>(sinks + row.head) * LOG2_E, 1};
  }
  Softmax opening(const Work& work, int index) const {
    return work.parts > 1 ? Softmax{} : opening(Row(work, index));
  }

  // These three write a lane's share of rows `index` and `index + 8`. `column(i)` is the column of
  // its i-th value.
  template <int LANE_ROWS, int COLUMNS>
  void write_part(const WeightedValues<LANE_ROWS, COLUMNS>& result, const Work& work, int index,
                  auto column, void put(float*, float2) = store_pair) const {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const Row row(work, index + 8 * r);
      if (!row.real) continue;
      Part* part = find_part(work, row, work.key_begin / SEGMENT - work.oldest() / SEGMENT);
      if (column(0) == 0) put(&part->peak, {result.softmax[r].peak, result.softmax[r].sum});
#pragma unroll
      for (int i = 2 * r; i < COLUMNS / 2; i += 4)
        if (in_head(column(i)))
          put(part->values + column(i), {result.values[i], result.values[i + 1]});
    }
  }

  template <int LANE_ROWS, int COLUMNS>
  void write(const WeightedValues<LANE_ROWS, COLUMNS>& result, const Work& work, int index,
             auto column) const {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const Row row(work, index + 8 * r);
      if (!row.real) continue;
      half2 pairs[COLUMNS / 8];
      result.normalize(r, pairs);
#pragma unroll
      for (int j = 0; j < COLUMNS / 8; ++j)
        if (in_head(column(4 * j)))
          pairs[j] = gated(pairs[j], gates<half2>(work, row, column(4 * j)));
#pragma unroll
      for (int j = 0; j < COLUMNS / 8; ++j)
        if (in_head(column(4 * j))) store(output(work, row, column(4 * j)), pairs[j]);
    }
  }

  // For columns in a row from `first`. Lanes trade pairs, so that each stores 16 bytes at a time.
  template <int LANE_ROWS, int COLUMNS>
  void write_wide(const WeightedValues<LANE_ROWS, COLUMNS>& result, const Work& work, int index,
                  int first) const {
    first += lane() % 4 * 8;
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const Row row(work, index + 8 * r);
      uint4 sigmoids[COLUMNS / 32];
#pragma unroll
      for (int j = 0; j < COLUMNS / 32; ++j) sigmoids[j] = gates<uint4>(work, row, first + 32 * j);
      half2 pairs[COLUMNS / 8];
      result.normalize(r, pairs);
#pragma unroll
      for (int j = 0; j < COLUMNS / 32; ++j) {
        const uint4 v = transposed(pairs + 4 * j), g = sigmoids[j];
        if (row.real)
          store(output(work, row, first + 32 * j),
                uint4{gated(v.x, g.x), gated(v.y, g.y), gated(v.z, g.z), gated(v.w, g.w)});
      }
    }
  }

  // With split-KV, the block's first THREADS threads call this once they have written its part.
  template <int THREADS>
  void merge_if_last(const Work& work) const {
    if (!last_to_arrive<THREADS>(counters + work.first_part * KV_HEADS + work.kv_head, work.parts))
      return;
    merge<THREADS>(work, [&](const Row& row, int column, int first, auto fold) {
      float2 stats[BATCH];
      float4 values[BATCH];
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        const Part* part = find_part(work, row, min(first + j, work.parts - 1));
        stats[j] = load_fresh<float2>(&part->peak);
        values[j] = load_fresh<float4>(part->values + column);
      }
#pragma unroll
      for (int j = 0; j < BATCH; ++j)
        fold({first + j < work.parts ? stats[j].x : -INFINITY, stats[j].y}, values[j]);
    });
  }

 protected:
  Part* find_part(const Work& work, const Row& row, int segment) const {
    return parts + u32((work.first_part + segment * work.rows + row.token) * HEADS + row.head);
  }
  static void store_pair(float* to, float2 pair) { store(to, pair); }
  static bool in_head(int column) { return HEAD_SIZE % 64 == 0 || column < HEAD_SIZE; }
  template <class T>
  T gates(const Work& work, const Row& row, int column) const {
    return OUTPUT_GATE ? load_fresh<T>(row.query(queries, work) + Q_SIZE + column) : T{};
  }
  static half2 gated(half2 pair, half2 sigmoids) {
    return OUTPUT_GATE ? hmul(pair, sigmoids) : pair;
  }
  half* output(const Work& work, const Row& row, int column) const {
    return out + tiled(work.row + row.token, row.head * HEAD_SIZE + column);
  }

  // Of the 4 x 4 words that each four lanes hold.
  static uint4 transposed(u32* words) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i & bit) continue;
        const bool upper = lane() & bit;
        const u32 got = __shfl_xor_sync(ALL_LANES, upper ? words[i] : words[i + bit], bit);
        words[i] = upper ? got : words[i], words[i + bit] = upper ? words[i + bit] : got;
      }
    return {words[0], words[1], words[2], words[3]};
  }

  // Folds a task's parts, four columns to a thread. `read(row, column, first, fold)` loads the
  // BATCH from `first` all at once, and calls `fold(softmax, values)` for each in turn.
  static constexpr int BATCH = 12;
  template <int THREADS>
  void merge(const Work& work, auto read) const {
    for (u32 at = threadIdx.x * 4; at < work.rows * GROUP * HEAD_SIZE; at += THREADS * 4) {
      const Row row(work, at / HEAD_SIZE);
      const int column = at % HEAD_SIZE;
      const uint2 sigmoids = gates<uint2>(work, row, column);
      Softmax softmax = opening(row);
      float4 total = {};
      for (int first = 0; first < work.parts; first += BATCH)
        read(row, column, first, [&](Softmax later, float4 v) {
          const float2 w = softmax.fold(later);
          total = {Softmax::blend(total.x, v.x, w), Softmax::blend(total.y, v.y, w),
                   Softmax::blend(total.z, v.z, w), Softmax::blend(total.w, v.w, w)};
        });
      const uint2 v = to_half4(total * (1 / softmax.sum));
      store(output(work, row, column), uint2{gated(v.x, sigmoids.x), gated(v.y, sigmoids.y)});
    }
  }
};

// A decoding token's queries, straight into registers, which is the shortest way.
template <int LANE_ROWS>
struct TokenQueries {
  static constexpr int BYTES = 0;  // of shared memory
  uint4 fragments[HEAD_SIZE / 16];

  TokenQueries(const half* queries, const Work& work, u8* = nullptr) {
    auto pair = [&](int r, int at) {
      const half* query = Row(work, lane() / 4 + 8 * r).query(queries, work);
      return r < LANE_ROWS ? load_fresh<half2>(query + at + column_of(0)) : 0;
    };
#pragma unroll
    for (int at = 0; at < HEAD_SIZE; at += 16)
      fragments[at / 16] = {pair(0, at), pair(1, at), pair(0, at + 8), pair(1, at + 8)};
  }
  uint4 fragment(int, int step) const { return fragments[step]; }
};
