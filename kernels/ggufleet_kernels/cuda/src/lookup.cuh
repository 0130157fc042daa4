// Reads one row of a table. It lies in strips like any other matrix, so a model with tied
// embeddings keeps one copy.
#pragma once
#include "strip.cuh"

// The whole block calls this, and a warp fetches each chunk.
template <class Format, int CHUNKS>
void look_up(const u8* table, int token, half* row) {
  if (lane() / 4 == token % 8)
    for (int chunk = warp(); chunk < CHUNKS; chunk += blockDim.x / 32) {
      Strip<Format> strip;
      strip.load(table + strip_offset<Format>(token, chunk, CHUNKS));
#pragma unroll
      for (int pair = 0; pair < 32; pair += 2)
        store(row + chunk * CHUNK + pair_column(pair),
              token & 8 ? strip.weights(pair + 1) : strip.weights(pair));
    }
  __syncthreads();
}
