// The convolution and recurrence of a Gated DeltaNet, for the runs that do not fit the ring.
// delta_finish.cu follows. A block takes COLUMNS columns of one head through a whole run, LENGTH
// positions at a time, and fetches the next ones meanwhile. Its float32 arithmetic bounds it.
//
// Defines: LENGTH, UNROLL, SHARED_BYTES, and those of delta_rule.cuh
#include "delta_rule.cuh"

constexpr int PARTS = HEAD_SIZE / COLUMNS;
static_assert(sizeof(Tokens<LENGTH>) <= SHARED_BYTES && LENGTH <= THREADS);

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_long(const Step* step, Layer layer, float* results) {
  extern __shared__ __align__(16) u8 memory[];
  auto& tokens = *reinterpret_cast<Tokens<LENGTH>*>(memory);
  wait_for_previous_kernel();
  for (int unit = blockIdx.x; unit < step->long_runs * HEADS * PARTS; unit += gridDim.x) {
    const RecurrentRun run = step->run(unit / (HEADS * PARTS));
    const int head = unit / PARTS % HEADS, first_column = unit % PARTS * COLUMNS;
    const float2 decay = load_constant<float2>(layer.decay + 2 * head);
    auto fetch = [&](int first) {
      tokens.fetch(layer, run, head, first_column, first, first - HISTORY,
                   min(first + LENGTH, run.end));
    };
    float* own = results + head * HEAD_SIZE + first_column;
    auto result = [&](int position) {
      return own + (run.row + position - run.start) * VALUES_SIZE;
    };

    State state(layer, run, head, first_column);
    tokens.fetch_conv(layer, head, first_column);
    fetch(run.position);
    state.begin(layer, run);
    for (int first = run.position; first < run.end; first += LENGTH) {
      const int end = min(first + LENGTH, run.end);
      tokens.convolve<4>(head, decay, 0, end - first);
      if (end < run.end) fetch(end);
      state.advance<UNROLL>(layer, run, tokens, first, first, end, result);
    }
  }
}
