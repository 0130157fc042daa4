// Follows delta_long.cu with what needs all of that kernel's blocks to have ended: the norm over
// each whole head, and the rewriting of the rings that they read. Memory bounds it.
//
// Defines: those of delta_rule.cuh
#include "delta_rule.cuh"

constexpr int BLOCK = 256, BATCH = 4;

extern "C" __global__ void __launch_bounds__(BLOCK, 4)
    delta_finish(const Step* step, DeltaNet layer, const float* results) {
  let_next_kernel_start();
  const float4 gain = layer.read_gain();
  wait_for_previous_kernel();
  const int thread = blockIdx.x * BLOCK + threadIdx.x, threads = gridDim.x * BLOCK;
  constexpr int PIECES = GATE_BEGIN / 8;
  for (int i = threads - 1 - thread; i < step->long_runs * PIECES; i += threads)
    layer.keep_inputs(step->run(i / PIECES), i % PIECES * 8);

  for (int index = 0; index < step->long_runs; ++index) {
    const RecurrentRun& run = step->run(index);
    const int end = (run.row + run.end - run.start) * HEADS;
    for (int item = run.row * HEADS + thread / 32 * BATCH; item < end;
         item += threads / 32 * BATCH) {
      float4 own[BATCH] = {};
      uint2 gates[BATCH];
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        const int at = min(item + j, end - 1);
        if (layer.in_head())
          own[j] = load_fresh<float4>(results + u64(at) * HEAD_SIZE + 4 * lane());
        gates[j] = layer.read_gate(at / HEADS, at % HEADS);
      }
#pragma unroll
      for (int j = 0; j < BATCH; ++j)
        if (const int at = item + j; at < end)
          layer.write(at / HEADS, at % HEADS, own[j], gain, gates[j]);
    }
  }
}
