// Reduces each row of logits to a proposal: ggufleet.sampling.propose, on the device.
//
// Hashing noise for every token bounds it, so a row is cut into slices, a block to each. The last
// block to finish follows the chain of contenders alone. That takes a pass over the row for each
// link, but hashes only the few tokens that rank above the last contender.
//
// Defines: SLICE, CANDIDATES, ALTERNATIVES, and those of draw.cuh
#include "draw.cuh"

constexpr int SLICES = ceil_div(TOKENS, SLICE), NO_TOKEN = -1, NONE_LEFT = -2;
static_assert(SLICES * ALTERNATIVES <= THREADS);

// ggufleet.sampling.SHORTLIST and PROPOSAL
struct Shortlist {
  int guess;
  int token[CANDIDATES];
  float logit[CANDIDATES], logprob[CANDIDATES];
  int rank[CANDIDATES];
  float mass_above[CANDIDATES];

  void set(int slot, int t, float l, float p, int r, float m) {
    token[slot] = t, logit[slot] = l, logprob[slot] = p, rank[slot] = r, mass_above[slot] = m;
  }
  // Makes a contender the guess, and moves those before it down.
  void push(int t, float l, float p, int r, float m) {
    for (int i = CANDIDATES - 2; i > 0; --i)
      set(i + 1, token[i], logit[i], logprob[i], rank[i], mass_above[i]);
    set(1, guess = t, l, p, r, m);
  }
};
struct Proposal {
  Shortlist shortlist;
  struct {
    int token;
    float logprob;
  } alternatives[ALTERNATIVES];
  float total;
};

// What a block finds in its slice.
struct Slice {
  float raw_top, raw_sum;  // of the model's own logits, and of exp(logit - raw_top)
  Ranked top;              // of the adjusted ones
  float weight;            // the sum of Draw::weight against that
  int contender;
  Ranked alternatives[ALTERNATIVES];
};

inline int slice_begin() { return blockIdx.x * SLICE; }
inline int slice_end() { return min(slice_begin() + SLICE, TOKENS); }

// The top-ranked of the slice's logits that rank no higher than `ceiling`.
inline Ranked slice_top(const float* logits, Ranked ceiling = ~0ull) {
  Ranked top = 0;
  each_logit(logits, slice_begin(), slice_end(), [&](int token, float logit) {
    if (const Ranked r = ranked(logit, token); r <= ceiling) top = max(top, r);
  });
  return block_reduce(top, Max());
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

inline void summarize(Slice& slice, const float* raw, const float* logits, const Sampling& sampling,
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
  raw_sum = block_reduce(raw_sum, Add());
  int contender = token_of(top);
  if (!draw.greedy) weight = block_reduce(weight, Add()), contender = contest.winner();
  if (threadIdx.x == 0)
    slice.raw_top = value_of(raw_top), slice.raw_sum = raw_sum, slice.top = top,
    slice.weight = weight, slice.contender = contender;

  Ranked alternative = raw_top;
  for (int i = 0; i < sampling.alternatives; ++i) {
    if (i > 0) alternative = slice_top(raw, alternative - 1);
    if (threadIdx.x == 0) slice.alternatives[i] = alternative;
  }
}

inline float log_sum_exp(const Slice* slices) {
  const float2 mine = threadIdx.x < SLICES ? load_fresh<float2>(&slices[threadIdx.x].raw_top)
                                           : float2{-INFINITY, 0};
  const float top = block_reduce(mine.x, Max());
  return top + logf(block_reduce(mine.y * __expf(mine.x - top), Add()));
}

inline void merge_alternatives(Proposal& out, const Slice* slices, int count, float log_sum) {
  const int slice = threadIdx.x / ALTERNATIVES, place = threadIdx.x % ALTERNATIVES;
  Ranked mine =
      slice < SLICES && place < count ? load_fresh<u64>(slices[slice].alternatives + place) : 0;
  for (int i = 0; i < count; ++i) {
    const Ranked next = block_reduce(mine, Max());
    if (mine == next) mine = 0;
    const bool real = value_of(next) > -INFINITY;
    if (threadIdx.x == 0)
      out.alternatives[i] = {real ? token_of(next) : NO_TOKEN,
                             real ? value_of(next) - log_sum : -INFINITY};
  }
}

// Thread 0 fills in `out`. Returns the proposal's `total`.
inline float follow_chain(Shortlist& out, const float* raw, const float* logits,
                          const Slice* slices, const Sampling& sampling, const Draw& draw,
                          float log_sum) {
  const Slice* mine = slices + threadIdx.x;
  const Ranked own_top = threadIdx.x < SLICES ? load_fresh<u64>(&mine->top) : 0,
               first = block_reduce(own_top, Max());
  const float top = value_of(first);
  if (threadIdx.x == 0) out.guess = NONE_LEFT;
  if (!isfinite(top)) return 0;
  auto logprob = [&](int token) { return load_fresh<float>(raw + token) - log_sum; };
  if (threadIdx.x == 0) out.set(0, token_of(first), top, logprob(token_of(first)), 0, 0);

  const bool limit_k = sampling.top_k > 0 && sampling.top_k < TOKENS, limit_p = sampling.top_p < 1;
  int next = token_of(first);
  float total = 0;
  if (!draw.greedy) {
    Contest contest(draw, first);
    if (threadIdx.x < SLICES) {
      const int contender = load_fresh<int>(&mine->contender);
      total = load_fresh<float>(&mine->weight) * draw.weight(value_of(own_top), top);
      contest.enter(contender, load_fresh<float>(logits + contender));
    }
    next = contest.winner();
    total = limit_k && limit_p ? top_k_weight(logits, draw, top, sampling.top_k)
                               : block_reduce(total, Add());
  }
  for (;;) {
    const int token = next;
    const float logit = load_fresh<float>(logits + token);
    int rank = 0;
    float mass = 0;
    if ((limit_k || limit_p || sampling.max_gap) && token != token_of(first)) {
      Contest contest(draw, first);
      each_logit(logits, 0, TOKENS, [&](int other, float value) {
        if (value < logit || value == logit && other >= token) return;
        ++rank, mass += draw.weight(value, top);
        contest.enter(other, value);
      });
      rank = block_reduce(rank, Add()), mass = block_reduce(mass, Add()) / total;
      next = contest.winner();
    }
    if (threadIdx.x == 0) out.push(token, logit, logprob(token), rank, limit_p ? mass : 0);
    const bool allowed =
        (!limit_k || rank < sampling.top_k) && (!limit_p || mass < sampling.top_p) &&
        (!sampling.max_gap || (top - logit) * draw.inverse_temperature <= sampling.max_gap);
    if (allowed || rank == 0) return total;
  }
}

// The grid is (SLICES, samples). `proposals` is host memory; `guesses` feeds the next step.
extern "C" __global__ void __launch_bounds__(THREADS)
    select(const Step* step, const float* all_logits, float* all_adjusted, Slice* all_slices,
           u32* counters, int* guesses, const int* inputs, Proposal* proposals) {
  const int sample = blockIdx.y;
  if (sample >= step->samples) return wait_for_previous_kernel();
  const Sampling sampling = step->sampling(sample);
  const Draw draw(sampling);
  const float *raw = all_logits + u64(sample) * TOKENS, *logits = raw;
  Slice* slices = all_slices + sample * SLICES;
  wait_for_previous_kernel();

  if (sampling.adjusted()) {
    float* adjusted = all_adjusted + u64(sample) * TOKENS;
    adjust(adjusted, raw, step, sampling, inputs + step->sampled_row(sample));
    logits = adjusted;
  }
  summarize(slices[blockIdx.x], raw, logits, sampling, draw);
  if (!last_to_arrive<THREADS>(counters + sample, SLICES)) return;

  Proposal& proposal = proposals[step->first_proposal + sample];
  __shared__ Shortlist shortlist;  // Only thread 0 uses it, but the chain needs the registers.
  if (threadIdx.x == 0) {
    shortlist = {NO_TOKEN};
    for (int& token : shortlist.token) token = NO_TOKEN;
  }
  float total = 0;
  if (const float log_sum = log_sum_exp(slices); isfinite(log_sum)) {
    merge_alternatives(proposal, slices, sampling.alternatives, log_sum);
    if (const int token = sampling.forced - 1; token < 0)
      total = follow_chain(shortlist, raw, logits, slices, sampling, draw, log_sum);
    else if (threadIdx.x == 0)
      shortlist.set(0, shortlist.guess = token, 0, load_fresh<float>(raw + token) - log_sum, 0, 0);
  }
  if (threadIdx.x == 0) {
    guesses[step->first_guess + sample] = shortlist.guess;
    proposal.shortlist = shortlist, proposal.total = total;
  }
}
