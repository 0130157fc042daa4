// Adds up the results of each row's experts, in order, and finishes the total as a matmul's.
// Reading them from L2 bounds it.
//
// Defines: SPLITS (results for each row), and those of finish.cuh
#include "finish.cuh"

constexpr int ROUNDS = 2, ROWS = ROUNDS * WARPS;

// The grid is (1, rows / ROWS, TILES), and `results` is [row][split][output].
extern "C" __global__ void __launch_bounds__(CONSUMERS)
    combine(const Step* step, const float* results, Epilogue epilogue) {
  __shared__ RowInfo rows[ROWS];
  const int first = blockIdx.y * ROWS, count = min(ROWS, Epilogue::rows(step) - first);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (count <= 0) return;
  if (threadIdx.x < count) rows[threadIdx.x] = epilogue.describe(step, first + threadIdx.x);
  __syncthreads();
  auto total = [&](int i) {
    const float* own = results + (u64(first + i) * SPLITS * TILES + blockIdx.z) * 128 + 4 * lane();
    float4 total = load_fresh<float4>(own);
#pragma unroll
    for (int split = 1; split < SPLITS; ++split)
      total = total + load_fresh<float4>(own + split * TILES * 128);
    return total;
  };
  finish<ROUNDS, ROUNDS>(
      epilogue, blockIdx.z, first, count, uniform_warp(), [&](int i) { return rows[i]; }, [] {},
      total);
}
