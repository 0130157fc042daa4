// Writes the residual stream again as the input of a matmul, under two more norms' gains, for
// layers whose blocks read it through several. Memory bounds it.
//
// Defines: those of activations.cuh
#include "rows.cuh"
#include "step.cuh"

struct Copy {
  const float* gain;
  half* gained;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    regain(const Step* step, const float* x, const RowStats* stats, Copy first, Copy second) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x >= step->rows) return;
  const float scale = load_fresh<float>(&stats[blockIdx.x].scale);
  Row(x).each([&](float4 value, int column) {
    auto write = [&](Copy copy) {
      store(copy.gained + tiled(blockIdx.x, column),
            to_half4(value * scale * load_constant<float4>(copy.gain + column)));
    };
    write(first), write(second);
  });
}
