// The end of a matmul: hands a tile's sums to the epilogue.
//
// Defines: TILES, and those of epilogues.cuh
#pragma once
#include "epilogues.cuh"

constexpr int CONSUMERS = 256, WARPS = CONSUMERS / 32;

// Of `count` rows from `first`, this warp finishes up to ROUNDS, APART from each other and starting
// with the `own`-th. `info(i)` and `total(i)` are those of the i-th, and `ready()` comes before any
// total. A total need only convert to float4, which is done once for each row.
template <int ROUNDS, int BATCH, int APART = WARPS>
void finish(const Epilogue& epilogue, int tile, int first, int count, int own, auto info,
            auto ready, auto total) {
  const int column = tile * 128 + 4 * lane();
  // Rounds past the last row repeat its loads, so that no branch comes between the loads.
  auto index = [&](int round) { return min(own + round * APART, count - 1); };
  const auto per_column = epilogue.per_column(column);
  float4 per_row[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i)
    per_row[i] = epilogue.per_row(info(index(i)), first + index(i), column);
  ready();

#pragma unroll
  for (int i = 0; i < ROUNDS; i += BATCH) {
    decltype(total(0)) totals[BATCH];
#pragma unroll
    for (int j = 0; j < BATCH && i + j < ROUNDS; ++j) totals[j] = total(index(i + j));
#pragma unroll
    for (int j = 0; j < BATCH && i + j < ROUNDS; ++j) {
      const int at = own + (i + j) * APART;
      if (at >= count) return;
      epilogue.finish(info(at), first + at, column, totals[j], per_column, per_row[i + j]);
    }
  }
}
