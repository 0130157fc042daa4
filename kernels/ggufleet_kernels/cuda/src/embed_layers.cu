// Turns a row's projection into its embedding for every layer, in place, as
// ggufleet_kernels.weights.LayerEmbeddings says. A warp takes a layer. Latency bounds it.
//
// Defines: FORMAT, LAYERS, SIZE (of each layer's), TABLE_SCALE, EPSILON
#include "lookup.cuh"
#include "step.cuh"

constexpr int THREADS = 1024, CHUNKS = ceil_div(LAYERS * SIZE, CHUNK);

extern "C" __global__ void __launch_bounds__(THREADS)
    embed_layers(const Step* step, const int* tokens, const u8* table, const float* gain,
                 float* embeddings) {
  __shared__ __align__(16) half looked_up[CHUNKS * CHUNK];
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x >= step->rows) return;
  look_up<FORMAT, CHUNKS>(table, load_fresh<int>(tokens + blockIdx.x), looked_up);

  for (int layer = warp(); layer < LAYERS; layer += THREADS / 32) {
    float* own = embeddings + u64(blockIdx.x) * CHUNKS * CHUNK + layer * SIZE;
    float squares = 0;
    for (int i = 4 * lane(); i < SIZE; i += 128) {
      const float4 value = load_fresh<float4>(own + i);
      squares += sum(value * value);
    }
    const float factor = rsqrtf(warp_reduce(squares, Add()) / SIZE + EPSILON);
    for (int i = 4 * lane(); i < SIZE; i += 128) {
      const float4 normed = load_fresh<float4>(own + i) * factor * load_constant<float4>(gain + i);
      const float4 entry = to_float4(load<uint2>(looked_up + layer * SIZE + i));
      store(own + i, (normed + entry * TABLE_SCALE) * 0.70710678f);
    }
  }
}
