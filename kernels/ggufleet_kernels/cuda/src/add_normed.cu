// Normalizes a projection and adds it to the residual stream, for families with a norm after each
// block. That needs the whole row, which no block of matmul.cu sees. Memory bounds it.
//
// Defines: EPSILON, SCALE, OUTPUT_SCALE, and those of activations.cuh
#include "rows.cuh"
#include "step.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    add_normed(const Step* step, const float* projection, const float* gain, Residual residual) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x >= step->rows) return;

  Row row(projection);
  row.normalize(gain, EPSILON, SCALE);
  row.add_to(residual, OUTPUT_SCALE);
}
