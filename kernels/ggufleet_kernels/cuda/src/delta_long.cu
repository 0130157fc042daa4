// The convolution and recurrence of a Gated DeltaNet, for the runs that do not fit the ring.
// delta_finish.cu follows. A block takes COLUMNS columns of one head through a whole run, LENGTH
// positions at a time. While its last warps hold the state and go through one stretch of tokens,
// the CONVOLVERS threads before them make the next. The recurrence's float32 arithmetic bounds it.
//
// Defines: CONVOLVERS, LENGTH, UNROLL, SHARED_BYTES, and those of delta_rule.cuh
#include "delta_rule.cuh"

constexpr int PARTS = HEAD_SIZE / COLUMNS, THREADS = CONVOLVERS + STATE_THREADS;

struct Shared {
  Convolution<LENGTH, CONVOLVERS> convolution;
  Token tokens[2][LENGTH];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "delta_net.py and delta_long.cu disagree");

// Both kinds of warp call this once for each stretch, when it has been made.
inline void hand_over() { asm volatile("bar.sync 0;" ::: "memory"); }

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_long(const Step* step, DeltaNet layer, float* results) {
  extern __shared__ __align__(16) u8 memory[];
  auto& [convolution, tokens] = *reinterpret_cast<Shared*>(memory);
  const bool convolves = uniform_warp() < CONVOLVERS / 32;
  int stretch = 0;
  wait_for_previous_kernel();
  for (int unit = blockIdx.x; unit < step->long_runs * HEADS * PARTS; unit += gridDim.x) {
    const RecurrentRun run = step->run(unit / (HEADS * PARTS));
    const int head = unit / PARTS % HEADS, first_column = unit % PARTS * COLUMNS;
    auto end_of = [&](int first) { return min(first + LENGTH, run.end); };
    if (convolves) {
      const float2 decay = load_constant<float2>(layer.decay + 2 * head);
      convolution.fetch_weights(layer, head, first_column);
      convolution.fetch(layer, run, head, first_column, run.position, end_of(run.position));
      for (int first = run.position; first < run.end; first += LENGTH) {
        const int end = end_of(first);
        convolution.convolve(head, decay, end - first, tokens[stretch++ % 2]);
        if (end < run.end) convolution.fetch(layer, run, head, first_column, end, end_of(end));
        hand_over();
      }
    } else {
      float* own = results + u64(run.row) * VALUES_SIZE + head * HEAD_SIZE + first_column;
      State state(layer, run, head, first_column);
      state.begin(layer, run);
      for (int first = run.position; first < run.end; first += LENGTH) {
        hand_over();
        state.advance<VALUES_SIZE, UNROLL>(layer, run, tokens[stretch++ % 2], first, end_of(first),
                                           own);
      }
    }
  }
}
