// Looks up each row's token and starts the residual stream. Only latency bounds it.
//
// Defines: FORMAT, SCALE, and those of activations.cuh
#include "lookup.cuh"
#include "rows.cuh"
#include "step.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    embed(const Step* step, const int* guesses, int* inputs, const u8* table, Residual residual) {
  __shared__ __align__(16) half looked_up[WIDTH_TILES * CHUNK];
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x >= step->rows) return;
  int token = step->token(blockIdx.x);
  if (token < 0) token = max(0, load_fresh<int>(guesses + ~token));
  if (threadIdx.x == 0) inputs[blockIdx.x] = token;  // for penalties

  look_up<FORMAT, WIDTH_TILES>(table, token, looked_up);
  Row row;
  row.each([&](float4& value, int column) {
    value = to_float4(load<uint2>(looked_up + column)) * SCALE;
  });
  row.write(residual);
}
