// Starts a stage of a split model with what the one before it sent. Memory bounds it.
//
// The stream is written as the kernel before the cut wrote it, with the same scale, so the first
// matmul reads the very bits that it would on one GPU.
//
// Defines: those of crossing.cuh
#include "crossing.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    receive(const Step* step, CrossingRow* rows, int* tokens, float* embeddings,
            Residual residual) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int row = blockIdx.x;
  if (row >= step->rows) return;
  CrossingRow& in = rows[row];
  if (threadIdx.x == 0) tokens[row] = load_fresh<int>(&in.token);  // for penalties
  copy_embeddings(embeddings + u64(row) * EMBEDDINGS, in.embeddings());

  Row stream(in.values, 0);
  const float scale = load_fresh<float>(&in.scale);
  if (scale < 0) return stream.write(residual);
  stream.each([&](float4 value, int column) {
    residual.write(row, column, value, residual.gains(column), scale);
  });
}
