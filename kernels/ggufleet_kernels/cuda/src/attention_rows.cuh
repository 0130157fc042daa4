// What both attention kernels do with a task's query rows: find them, and write their results.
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
    const int unit = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (unit >= step->tasks(CACHE_GROUP) * KV_HEADS) return {};
    return {step->task(CACHE_GROUP, unit / KV_HEADS), unit % KV_HEADS};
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

  // Writes a lane's share of rows `index` and `index + 8`. `column(i)` is that of its i-th value.
  template <int HALVES, int COLUMNS>
  void write(const Mixture<HALVES, COLUMNS>& result, const Work& work, int index,
             auto column) const {
#pragma unroll
    for (int r = 0; r < HALVES; ++r) {
      const Row row(work, index + 8 * r);
      if (!row.real) continue;
      auto each = [&](auto f) {
#pragma unroll
        for (int i = 2 * r; i < COLUMNS / 2; i += 4)
          if (HEAD_SIZE % 64 == 0 || column(i) < HEAD_SIZE)
            f(i, float2{result.values[i], result.values[i + 1]});
      };
      const Softmax softmax = result.softmax[r];
      if (work.parts > 1) {
        Part* part = find_part(work, row, work.key_begin / SEGMENT - work.oldest() / SEGMENT);
        if (column(0) == 0) store(&part->peak, float2{softmax.peak, softmax.sum});
        each([&](int i, float2 v) { store(part->values + column(i), v); });
        continue;
      }
      half2 gates[COLUMNS / 8];
      if (OUTPUT_GATE)
        each([&](int i, float2) { gates[i / 4] = load_fresh<half2>(gate(work, row) + column(i)); });
      const float inverse = 1 / softmax.sum;
      each([&](int i, float2 v) {
        store(output(work, row, column(i)), finish(v, inverse, gates[i / 4]));
      });
    }
  }

  // With split-KV, the block's first THREADS threads call this once they have written its part.
  template <int THREADS>
  void merge_if_last(const Work& work) const {
    if (!last_to_arrive<THREADS>(counters + work.first_part * KV_HEADS + work.kv_head, work.parts))
      return;
    for (u32 at = threadIdx.x * 4; at < work.rows * GROUP * HEAD_SIZE; at += THREADS * 4)
      merge(work, Row(work, at / HEAD_SIZE), at % HEAD_SIZE);
  }

 private:
  Part* find_part(const Work& work, const Row& row, int segment) const {
    return parts + u32((work.first_part + segment * work.rows + row.token) * HEADS + row.head);
  }
  const half* gate(const Work& work, const Row& row) const {
    return row.query(queries, work) + Q_SIZE;
  }
  half* output(const Work& work, const Row& row, int column) const {
    return out + tiled(work.row + row.token, row.head * HEAD_SIZE + column);
  }
  static half2 finish(float2 v, float inverse, const half2& gates) {
    const float2 g = OUTPUT_GATE ? to_float2(gates) : float2{1, 1};
    return to_half2(v.x * inverse * g.x, v.y * inverse * g.y);
  }

  // Folds the parts of four columns.
  void merge(const Work& work, const Row& row, int column) const {
    const uint2 gates = OUTPUT_GATE ? load_fresh<uint2>(gate(work, row) + column) : uint2{};
    Softmax softmax = opening(row);
    float4 total = {};
    constexpr int BATCH = 12;  // loads in flight
    for (int i = 0; i < work.parts; i += BATCH) {
      float2 stats[BATCH];
      float4 values[BATCH];
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        const Part* part = find_part(work, row, min(i + j, work.parts - 1));
        stats[j] = load_fresh<float2>(&part->peak);
        values[j] = load_fresh<float4>(part->values + column);
      }
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        const float2 w = softmax.fold({i + j < work.parts ? stats[j].x : -INFINITY, stats[j].y});
        total = {Softmax::blend(total.x, values[j].x, w), Softmax::blend(total.y, values[j].y, w),
                 Softmax::blend(total.z, values[j].z, w), Softmax::blend(total.w, values[j].w, w)};
      }
    }
    const float inverse = 1 / softmax.sum;
    store(output(work, row, column), uint2{finish({total.x, total.y}, inverse, gates.x),
                                           finish({total.z, total.w}, inverse, gates.y)});
  }
};
