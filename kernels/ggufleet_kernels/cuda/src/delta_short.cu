// All of a Gated DeltaNet between its projections, for the runs that fit the ring: decoding, and
// the last few tokens of a prompt. A block takes one whole head of a run at a time.
//
// Reading the states bounds a large batch, so each block has L2 fetch its next one meanwhile. With
// few sequences latency does, and the earlier tokens are replayed EARLY, while the projections of
// the new ones are still being computed.
//
// Defines: EARLY, RESIDENT, and those of delta_rule.cuh
#include "delta_rule.cuh"

constexpr int LENGTH = RING - HISTORY;
static_assert(COLUMNS == HEAD_SIZE);

inline void prefetch(const Layer& layer, int slot, int head) {
  if (slot == RecurrentRun::NO_SLOT) return;
  for (int i = 32 * threadIdx.x; i < HEAD_SIZE * HEAD_SIZE; i += 32 * THREADS)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(layer.slots[slot].state[head][0] + i));
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    delta_short(const Step* step, Layer layer) {
  __shared__ Tokens<LENGTH> tokens;
  __shared__ __align__(16) float results[LENGTH][HEAD_SIZE];
  __shared__ __align__(16) float gain[128];
  if (warp() == 0) store(gain + 4 * lane(), layer.read_gain());
  const int units = step->sequences * HEADS;
  for (int unit = step->long_runs * HEADS + blockIdx.x; unit < units; unit += gridDim.x) {
    const RecurrentRun& run = step->run(unit / HEADS);
    const int head = unit % HEADS, first = run.position;
    const float2 decay = load_constant<float2>(layer.decay + 2 * head);
    uint2 gate;
    auto fetch_new = [&] {
      wait_for_previous_kernel();
      let_next_kernel_start();
      tokens.fetch(layer, run, head, 0, first, run.start, run.end);
      gate = layer.read_gate(run.row + min(warp(), run.end - run.start - 1), head);
      // The heads share out the columns. No block reads the rows of a ring that this writes.
      constexpr int PIECES = ceil_div(GATE_BEGIN / 8, HEADS);
      for (int i = threadIdx.x; i < PIECES; i += THREADS)
        if (const int column = (head * PIECES + i) * 8; column < GATE_BEGIN)
          layer.keep_inputs(run, column);
    };
    auto result = [&](int position) { return results[position - run.start]; };

    State state(layer, run, head, 0);
    tokens.fetch_conv(layer, head, 0);
    tokens.fetch(layer, run, head, 0, first, first - HISTORY, run.start);
    if (const int next = unit + gridDim.x; next < units)
      prefetch(layer, step->run(next / HEADS).source, next % HEADS);
    state.begin(layer, run);
    const int middle = EARLY ? run.start : first;
    if constexpr (EARLY) {
      tokens.convolve<2>(head, decay, 0, middle - first);
      state.advance<1>(layer, run, tokens, first, first, middle, result);
    }
    fetch_new();
    tokens.convolve<EARLY ? 1 : 2>(head, decay, middle - first, run.end - first);
    state.advance<1>(layer, run, tokens, first, middle, run.end, result);

    __syncthreads();
    for (int t = uniform_warp(); t < run.end - run.start; t += WARPS) {
      if (t >= WARPS) gate = layer.read_gate(run.row + t, head);
      const float4 own = layer.in_head() ? load<float4>(results[t] + 4 * lane()) : float4{};
      layer.write(run.row + t, head, own, load<float4>(gain + 4 * lane()), gate);
    }
  }
  wait_for_previous_kernel();  // so that this kernel cannot end before it
}
