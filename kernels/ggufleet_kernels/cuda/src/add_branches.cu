// Joins a dense block and the experts beside it, as ggufleet_kernels.weights.ParallelExperts says,
// and adds them to the residual stream. Memory bounds it.
//
// Defines: ROUTES, DENSE_EPSILON, MIXTURE_EPSILON, EPSILON, OUTPUT_SCALE, and those of
// activations.cuh
#include "rows.cuh"
#include "step.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    add_branches(const Step* step, const float* dense, const float* dense_gain,
                 const float* experts, const float* mixture_gain, const float* gain,
                 Residual residual) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x >= step->rows) return;

  Row row(dense), mixture(experts, blockIdx.x * ROUTES);
#pragma unroll
  for (int route = 1; route < ROUTES; ++route)
    mixture.add(Row(experts, blockIdx.x * ROUTES + route));
  row.normalize(dense_gain, DENSE_EPSILON);
  mixture.normalize(mixture_gain, MIXTURE_EPSILON);
  row.add(mixture);
  row.normalize(gain, EPSILON);
  row.add_to(residual, OUTPUT_SCALE);
}
