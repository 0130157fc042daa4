// The end of a matmul: adds up its split-K sums, and hands them to the epilogue.
//
// Defines: SPLITS, TILES, and those of epilogues.cuh
#pragma once
#include "epilogues.cuh"

constexpr int CONSUMERS = 256, WARPS = CONSUMERS / 32;

// Each split's sums, when several blocks share a tile: [row][split][output].
struct Partials {
  float* sums;

  float* at(int row, int split, int output) const {
    return sums + (u64(row) * SPLITS + split) * TILES * 128 + blockIdx.z * 128 + output;
  }
  float4 total(int row) const {
    float4 total = load_fresh<float4>(at(row, 0, 4 * lane()));
#pragma unroll
    for (int split = 1; split < SPLITS; ++split)
      total = total + load_fresh<float4>(at(row, split, 4 * lane()));
    return total;
  }
};

// Finishes tile blockIdx.z for `count` rows from `first`, at most ROUNDS to a warp. `info(i)` and
// `total(i)` are those of the i-th. `ready()` comes before any total, and may call it all off.
template <int ROUNDS, int BATCH>
void finish(const Epilogue& epilogue, int first, int count, auto info, auto ready, auto total) {
  const int column = blockIdx.z * 128 + 4 * lane();
  // Rounds past the last row repeat its loads, so that no branch comes between the loads.
  auto index = [&](int round) { return min(warp() + round * WARPS, count - 1); };
  const auto per_column = epilogue.per_column(column);
  float4 per_row[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i)
    per_row[i] = epilogue.per_row(info(index(i)), first + index(i), column);
  if (!ready()) return;

#pragma unroll
  for (int i = 0; i < ROUNDS; i += BATCH) {
    float4 totals[BATCH];
#pragma unroll
    for (int j = 0; j < BATCH; ++j) totals[j] = total(index(i + j));
#pragma unroll
    for (int j = 0; j < BATCH; ++j) {
      const int at = uniform_warp() + (i + j) * WARPS;
      if (at >= count) return;
      epilogue.finish(info(at), first + at, column, totals[j], per_column, per_row[i + j]);
    }
  }
}
