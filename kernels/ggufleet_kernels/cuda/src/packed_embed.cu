// Adds up each row's embeddings of its token, position and segment. Only latency bounds it.
//
// Defines: FORMAT, and those of activations.cuh
#include "activations.cuh"
#include "lookup.cuh"
#include "packed.cuh"

constexpr int THREADS = 128;

// `positions` and `segments` may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
    packed_embed(const PackedStep* step, const u8* table, const float* positions,
                 const float* segments, float* out) {
  __shared__ __align__(16) half looked_up[WIDTH_TILES * CHUNK];
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int row = blockIdx.x;
  if (row >= step->rows) return;

  look_up<FORMAT, WIDTH_TILES>(table, step->token(row), looked_up);
  for (int column = 4 * threadIdx.x; column < WIDTH; column += 4 * THREADS) {
    float4 value = to_float4(load<uint2>(looked_up + column));
    if (positions)
      value = value + load_constant<float4>(positions + u64(step->position(row)) * WIDTH + column);
    if (segments)
      value = value + load_constant<float4>(segments + step->segment(row) * WIDTH + column);
    store(out + u64(row) * WIDTH_TILES * 128 + column, value);
  }
}
