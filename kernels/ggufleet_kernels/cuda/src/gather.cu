// Copies the sampled rows together, so that a prompt pays for one row of what follows and not for
// all: a matmul's inputs, the residual stream's statistics and, unless it is null, the stream.
//
// Defines: COLUMNS (of the inputs), and those of activations.cuh
#include "activations.cuh"
#include "step.cuh"

constexpr int THREADS = 512;

struct Rows {
  half* inputs;
  RowStats* stats;
  float* stream;
};

extern "C" __global__ void __launch_bounds__(THREADS) gather(const Step* step, Rows all, Rows out) {
  let_next_kernel_start();
  const int sample = blockIdx.x, row = sample < step->samples ? step->sampled_row(sample) : -1;
  wait_for_previous_kernel();
  if (row < 0) return;
  for (int column = threadIdx.x * 8; column < round_up(COLUMNS, 128); column += THREADS * 8)
    store(out.inputs + tiled(sample, column), load_fresh<uint4>(all.inputs + tiled(row, column)));
  if (threadIdx.x < sizeof(RowStats) / sizeof(float4))
    reinterpret_cast<float4*>(out.stats + sample)[threadIdx.x] =
        load_fresh<float4>(reinterpret_cast<const float4*>(all.stats + row) + threadIdx.x);
  constexpr u64 STRIDE = WIDTH_TILES * 128;
  for (int column = threadIdx.x * 4; out.stream && column < STRIDE; column += THREADS * 4)
    store(out.stream + sample * STRIDE + column,
          load_fresh<float4>(all.stream + row * STRIDE + column));
}
