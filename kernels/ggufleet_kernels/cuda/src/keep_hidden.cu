// Keeps the last hidden states of each run in its lane. Only latency bounds it.
//
// Defines: OWN (whether they are the block's, and not the model's), and those of hidden.cuh
#include "hidden.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    keep_hidden(const Step* step, Stream stream, Lane* lanes) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int row = blockIdx.x, later = row + RING;
  if (row >= step->rows || (later < step->rows && step->lane(later) == step->lane(row))) return;
  const int read = step->lane(row);
  half* kept = lanes[OWN ? min(read, ~read) : read][step->position(row) % RING];
  // The lane's next sequence may read this, and a NaN in its KV cache would spoil all its drafts.
  auto finite = [](float x) { return fabsf(x) <= 65504 ? x : 0; };
  stream.normed(row).each([&](float4 v, int column) {
    store(kept + column, to_half4({finite(v.x), finite(v.y), finite(v.z), finite(v.w)}));
  });
}
