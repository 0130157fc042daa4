// Ends a stage of a split model, by gathering what the next one needs. Memory bounds it.
//
// Defines: those of crossing.cuh
#include "crossing.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    send(const Step* step, CrossingRow* rows, const int* tokens, const float* embeddings,
         const float* x, const RowStats* stats) {
  wait_for_previous_kernel();
  const int row = blockIdx.x;
  if (row >= step->rows) return;
  CrossingRow& out = rows[row];
  Row(x).each([&](float4 value, int column) { store(out.values + column, value); });
  copy_embeddings(out.embeddings(), embeddings + u64(row) * EMBEDDINGS);
  if (threadIdx.x == 0) {
    out.token = load_fresh<int>(tokens + row);
    out.scale = load_fresh<float>(&stats[row].scale);
  }
}
