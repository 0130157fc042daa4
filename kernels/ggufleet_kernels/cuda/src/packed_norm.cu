// Adds a block's result to a pooling model's residual stream, and writes the stream's norm as the
// next matmul's input. A warp keeps a whole row in registers. Memory bounds it.
//
// Defines: EPSILON, FIRST (there is no stream yet), LAYER_NORM (or else RMS norm), IN_PLACE (the
// stream goes on normalized), and those of activations.cuh
#include "activations.cuh"
#include "packed.cuh"

constexpr int WARPS = 4;

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    packed_norm(const PackedStep* step, const float* update, const float* gain, const float* bias,
                float* stream, half* out) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int row = blockIdx.x * WARPS + warp();
  if (row >= step->rows) return;
  update += u64(row) * WIDTH_TILES * 128, stream += u64(row) * WIDTH_TILES * 128;

  float4 values[WIDTH_TILES];
  auto each = [&](auto f) {
#pragma unroll
    for (int i = 0; i < WIDTH_TILES; ++i)
      if (const int column = i * 128 + 4 * lane(); (i + 1) * 128 <= WIDTH || column < WIDTH)
        f(values[i], column);
  };
  auto mean = [&](auto term) {
    float total = 0;
    each([&](float4 v, int) { total += sum(term(v)); });
    return warp_reduce(total, Add()) / WIDTH;
  };

  each([&](float4& v, int column) {
    v = load_fresh<float4>(update + column);
    if (!FIRST) v = load_fresh<float4>(stream + column) + v;
  });
  if (!IN_PLACE) each([&](float4 v, int column) { store(stream + column, v); });
  if (LAYER_NORM) {
    const float shift = -mean([](float4 v) { return v; });
    each([&](float4& v, int) { v = v + float4{shift, shift, shift, shift}; });
  }
  const float factor = rsqrtf(mean([](float4 v) { return v * v; }) + EPSILON);
  each([&](float4 v, int column) {
    v = v * factor * load_constant<float4>(gain + column);
    if (LAYER_NORM) v = v + load_constant<float4>(bias + column);
    if (IN_PLACE) store(stream + column, v);
    store(out + tiled(row, column), to_half4(v));
  });
}
