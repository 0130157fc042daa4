// All of a Gated DeltaNet between its projections, for the runs that fit the ring: decoding, and
// the last few tokens of a prompt. A block takes one whole head of a run at a time.
//
// Reading the states bounds a large batch, and latency a small one. So a block has L2 fetch each
// state ahead of time: its first while the projections are computed, and then always its next.
//
// Defines: RESIDENT, and those of delta_rule.cuh
#include "delta_rule.cuh"

constexpr int THREADS = STATE_THREADS, WARPS = THREADS / 32, LENGTH = RING - HISTORY;
constexpr int PIECES = ceil_div(GATE_BEGIN / 8, HEADS);  // of a ring's row, that one head keeps
static_assert(COLUMNS == HEAD_SIZE);

inline void prefetch(const Step* step, const DeltaNet& layer, int unit) {
  if (unit >= step->sequences * HEADS) return;
  const int source = step->run(unit / HEADS).source, head = unit % HEADS;
  if (source == RecurrentRun::NO_SLOT) return;
  const float* state = layer.slots[source].state[head][0];
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x < HEAD_SIZE / 16)
    asm volatile(
        "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(state + threadIdx.x * 16 * HEAD_SIZE),
        "n"(16 * HEAD_SIZE * 4));
#else
  for (int i = 16 * threadIdx.x; i < HEAD_SIZE * HEAD_SIZE; i += 16 * THREADS)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(state + i));
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    delta_short(const Step* step, DeltaNet layer) {
  __shared__ Convolution<LENGTH, THREADS> convolution;
  __shared__ Token tokens[LENGTH];
  __shared__ __align__(16) float results[LENGTH][HEAD_SIZE], gain[128];
  int unit = step->long_runs * HEADS + blockIdx.x;
  prefetch(step, layer, unit);
  if (warp() == 0) store(gain + 4 * lane(), layer.read_gain());
  for (; unit < step->sequences * HEADS; unit += gridDim.x) {
    const RecurrentRun& run = step->run(unit / HEADS);
    const int head = unit % HEADS;
    const float2 decay = load_constant<float2>(layer.decay + 2 * head);
    convolution.fetch_weights(layer, head, 0);
    wait_for_previous_kernel();
    let_next_kernel_start();
    convolution.fetch(layer, run, head, 0, run.position, run.end);
    uint2 gate = layer.read_gate(run.row + min(warp(), run.end - run.start - 1), head);
    State state(layer, run, head, 0);
    prefetch(step, layer, unit + gridDim.x);

    convolution.convolve(head, decay, run.end - run.position, tokens);
    state.begin(layer, run);
    state.advance<HEAD_SIZE, 1>(layer, run, tokens, run.position, run.end, results[0]);
    __syncthreads();
    for (int t = uniform_warp(); t < run.end - run.start; t += WARPS) {
      if (t >= WARPS) gate = layer.read_gate(run.row + t, head);
      const float4 own = layer.in_head() ? load<float4>(results[t] + 4 * lane()) : float4{};
      layer.write(run.row + t, head, own, load<float4>(gain + 4 * lane()), gate);
    }
    // No block reads the rows of a ring that this writes.
    for (int i = THREADS - 1 - threadIdx.x; i < PIECES; i += THREADS)
      if (const int column = (head * PIECES + i) * 8; column < GATE_BEGIN)
        layer.keep_inputs(run, column);
  }
  wait_for_previous_kernel();  // so that this kernel cannot end before it
}
