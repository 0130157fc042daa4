// Finishes a matmul whose blocks shared out its splits, when it has too many rows for the last
// of them to do that alone. Reading the partial sums from L2 bounds it.
//
// Defines: those of finish.cuh
#include "finish.cuh"

constexpr int ROUNDS = 2, ROWS = ROUNDS * WARPS;

// The grid is (1, rows / ROWS, TILES).
extern "C" __global__ void __launch_bounds__(CONSUMERS)
    combine(const Step* step, Partials partials, Epilogue epilogue) {
  __shared__ RowInfo rows[ROWS];
  const int first = blockIdx.y * ROWS, count = min(ROWS, Epilogue::rows(step) - first);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (count <= 0) return;
  if (threadIdx.x < count) rows[threadIdx.x] = epilogue.describe(step, first + threadIdx.x);
  __syncthreads();
  finish<ROUNDS, ROUNDS>(
      epilogue, first, count, [&](int i) { return rows[i]; }, [] { return true; },
      [&](int i) { return partials.total(first + i); });
}
