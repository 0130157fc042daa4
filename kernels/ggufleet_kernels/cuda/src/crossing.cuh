// What a row of a step takes from one stage of a split model to the next.
//
// Defines: EMBEDDINGS (floats of per-layer embeddings, padded to a tile), and those of
// activations.cuh
#pragma once
#include "rows.cuh"
#include "step.cuh"

// ggufleet_kernels.crossing.Crossing.row
struct alignas(16) CrossingRow {
  float values[WIDTH_TILES * 128 + EMBEDDINGS];
  int token;
  float scale;  // that of RowStats, or negative if a CPU sent it

  float* embeddings() { return values + WIDTH_TILES * 128; }
};

inline void copy_embeddings(float* to, const float* from) {
  for (int i = 4 * threadIdx.x; i < EMBEDDINGS; i += 4 * THREADS)
    store(to + i, load_fresh<float4>(from + i));
}
