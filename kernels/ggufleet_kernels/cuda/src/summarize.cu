// The passes over a row of logits that every draw needs, a block to each slice. Blocks are small,
// so that some read while others wait at a barrier. Memory bounds a greedy row, and hashing noise
// for every token bounds the others.
//
// Defines: those of slices.cuh
#include "slices.cuh"

inline int slice_begin() { return blockIdx.x * SLICE; }
inline int slice_end() { return min(slice_begin() + SLICE, TOKENS); }

// The top-ranked of the slice's logits that rank no higher than `ceiling`.
inline Ranked slice_top(const float* logits, Ranked ceiling = ~0ull) {
  Ranked top = 0;
  each_logit(logits, slice_begin(), slice_end(), [&](int token, float logit) {
    if (const Ranked r = ranked(logit, token); r <= ceiling) top = max(top, r);
  });
  return block_reduce<THREADS>(top, Max());
}

// Writes the slice with its bias, penalties and mask. `input` points to the token that the row
// read, among those of the rows before it.
inline void adjust(float* out, const float* raw, const Step* step, const Sampling& s,
                   const int* input) {
  // The inputs that the adjustments do not count, and whether each has a record there.
  __shared__ int recent[1 + MAX_DRAFTS], recorded[1 + MAX_DRAFTS];
  const int uncounted = s.penalized() ? max(s.input_in_reply, 1) : 0;
  if (threadIdx.x < uncounted)
    recent[threadIdx.x] = load_fresh<int>(input - threadIdx.x), recorded[threadIdx.x] = false;
  each_logit(raw, slice_begin(), slice_end(), [&](int token, float logit) {
    const bool allowed = !s.mask || token / 32 < step->mask_words &&
                                        step->mask(s.mask - 1)[token / 32] >> token % 32 & 1;
    out[token] = allowed ? logit : -INFINITY;
  });
  __syncthreads();

  auto apply = [&](Adjustment a) {
    if (a.token < slice_begin() || a.token >= slice_end()) return;
    for (int i = 0; i < uncounted; ++i)
      if (a.token == recent[i]) recorded[i] = a.seen = 1, a.count += s.input_in_reply > 0;
    float x = out[a.token] + a.bias;
    if (a.seen && s.repetition_penalty)
      x = x > 0 ? x / s.repetition_penalty : x * s.repetition_penalty;
    out[a.token] = a.count ? x - s.frequency_penalty * a.count - s.presence_penalty : x;
  };
  for (int i = threadIdx.x; i < s.adjustment_count; i += THREADS)
    apply(step->adjustments()[s.adjustment_offset + i]);
  __syncthreads();
  if (threadIdx.x == 0)
    for (int i = 0; i < uncounted; ++i)
      if (!recorded[i]) apply({recent[i]});
  __syncthreads();
}

inline void describe(Slice& slice, const float* raw, const float* logits, const Sampling& sampling,
                     const Draw& draw) {
  const Ranked raw_top = slice_top(raw), top = logits == raw ? raw_top : slice_top(logits);
  auto base_of = [](Ranked r) { return value_of(r) == -INFINITY ? 0 : value_of(r); };
  const float raw_base = base_of(raw_top), base = base_of(top);
  float raw_sum = 0, weight = 0;  // NaN if any logit is NaN or +inf
  Contest contest(draw, top);
  each_logit(raw, slice_begin(), slice_end(),
             [&](int, float logit) { raw_sum += __expf(logit - raw_base); });
  if (!draw.greedy)
    each_logit(logits, slice_begin(), slice_end(), [&](int token, float logit) {
      weight += draw.weight(logit, base);
      contest.enter(token, logit);
    });
  raw_sum = block_reduce<THREADS>(raw_sum, Add());
  int contender = token_of(top);
  if (!draw.greedy) weight = block_reduce<THREADS>(weight, Add()), contender = contest.winner();
  if (threadIdx.x == 0)
    slice.raw_top = value_of(raw_top), slice.raw_sum = raw_sum, slice.top = top,
    slice.weight = weight, slice.contender = contender;

  Ranked alternative = raw_top;
  for (int i = 0; i < sampling.alternatives; ++i) {
    if (i > 0) alternative = slice_top(raw, alternative - 1);
    if (threadIdx.x == 0) slice.alternatives[i] = alternative;
  }
}

// The grid is (SLICES, samples).
extern "C" __global__ void __launch_bounds__(THREADS, 5)
    summarize(const Step* step, const float* all_logits, float* all_adjusted, Slice* slices,
              const int* inputs) {
  let_next_kernel_start();
  const int sample = blockIdx.y;
  if (sample >= step->samples) return wait_for_previous_kernel();
  const Sampling sampling = step->sampling(sample);
  const Draw draw(sampling);
  const float *raw = all_logits + u64(sample) * TOKENS, *logits = raw;
  wait_for_previous_kernel();

  if (sampling.adjusted()) {
    float* adjusted = all_adjusted + u64(sample) * TOKENS;
    adjust(adjusted, raw, step, sampling, inputs + step->sampled_row(sample));
    logits = adjusted;
  }
  describe(slices[sample * SLICES + blockIdx.x], raw, logits, sampling, draw);
}
