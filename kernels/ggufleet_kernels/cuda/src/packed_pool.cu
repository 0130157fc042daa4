// Reduces each input's rows to a vector, and with a rank head that vector to a score. A block takes
// one input, and writes its result straight to the host's memory. Only latency bounds it.
//
// Defines: ROWS (a PooledRows), RANKED, BIAS (of the score), and those of activations.cuh
#include "activations.cuh"
#include "packed.cuh"

constexpr int WARPS = 32;
enum class PooledRows { mean, first, last };

// Each warp adds every 32nd row, counted from the input's first, and then their sums are added.
inline void average(const float* rows, int count, float* vector) {
  __shared__ float4 of_warp[WARPS][32];
  for (int column = 4 * lane(); column < WIDTH_TILES * 128; column += 128) {
    float4 total = {};
#pragma unroll 4
    for (int row = warp(); row < count; row += WARPS)
      total = total + load_fresh<float4>(rows + u64(row) * WIDTH_TILES * 128 + column);
    of_warp[warp()][lane()] = total;
    __syncthreads();
    if (warp() == 0) {
      for (int other = 1; other < min(count, WARPS); ++other)
        total = total + of_warp[other][lane()];
      store(vector + column, total * (1.f / count));
    }
    __syncthreads();
  }
}

// A whole warp calls this.
inline float dot(const float* weights, const float* vector) {
  float total = 0;
#pragma unroll 8
  for (int column = 4 * lane(); column < WIDTH; column += 128)
    total += sum(load_constant<float4>(weights + column) * load<float4>(vector + column));
  return warp_reduce(total, Add());
}

// `dense` may be null.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    packed_pool(const PackedStep* step, const float* stream, const float* dense,
                const float* dense_bias, const float* output, float* results) {
  __shared__ __align__(16) float vector[WIDTH_TILES * 128];
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x >= step->inputs) return;
  const int first = step->first_row(blockIdx.x), end = step->first_row(blockIdx.x + 1);
  const int from = PooledRows::ROWS == PooledRows::last ? end - 1 : first;
  average(stream + u64(from) * WIDTH_TILES * 128,
          PooledRows::ROWS == PooledRows::mean ? end - first : 1, vector);

  const u64 result = step->first_result + blockIdx.x;
#if RANKED
  float share = 0;  // this warp's, of the score
  if (dense) {
    for (int row = warp(); row < WIDTH; row += WARPS)
      share += output[row] * tanhf(dot(dense + u64(row) * WIDTH, vector) + dense_bias[row]);
  } else if (warp() == 0) {
    share = dot(output, vector);
  }
  const float score = block_reduce(lane() ? 0 : share, Add()) + BIAS;
  if (threadIdx.x == 0) results[result] = score;
#else
  for (int column = 4 * threadIdx.x; column < WIDTH; column += 4 * blockDim.x)
    store(results + result * WIDTH + column, load<float4>(vector + column));
#endif
}
