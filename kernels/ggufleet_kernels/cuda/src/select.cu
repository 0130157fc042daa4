// Reduces each row of logits to a proposal: ggufleet.sampling.propose, on the device.
//
// A block merges what summarize.cu found in a row's slices, and follows the chain of contenders.
// That takes a pass over the row for each link, but hashes only the few tokens that rank above the
// last contender.
//
// Defines: CANDIDATES, and those of slices.cuh
#include "slices.cuh"

constexpr int NO_TOKEN = -1, NONE_LEFT = -2;
static_assert(THREADS == 1024 && SLICES * ALTERNATIVES <= THREADS);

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

// A block takes a sample. `proposals` is host memory; `guesses` feeds the next step.
extern "C" __global__ void __launch_bounds__(THREADS)
    select(const Step* step, const float* all_logits, const float* all_adjusted,
           const Slice* all_slices, int* guesses, Proposal* proposals) {
  const int sample = blockIdx.x;
  if (sample >= step->samples) return wait_for_previous_kernel();
  const Sampling sampling = step->sampling(sample);
  const Draw draw(sampling);
  const float* raw = all_logits + u64(sample) * TOKENS;
  const float* logits = sampling.adjusted() ? all_adjusted + u64(sample) * TOKENS : raw;
  const Slice* slices = all_slices + sample * SLICES;
  Proposal& proposal = proposals[step->first_proposal + sample];
  int& guess = guesses[step->first_guess + sample];
  __shared__ Shortlist shortlist;  // Only thread 0 fills it in, but the chain needs the registers.
  if (threadIdx.x == 0) {
    shortlist = {NO_TOKEN};
    for (int& token : shortlist.token) token = NO_TOKEN;
  }
  wait_for_previous_kernel();

  float total = 0;
  if (const float log_sum = log_sum_exp(slices); isfinite(log_sum)) {
    merge_alternatives(proposal, slices, sampling.alternatives, log_sum);
    if (const int token = sampling.forced - 1; token < 0)
      total = follow_chain(shortlist, raw, logits, slices, sampling, draw, log_sum);
    else if (threadIdx.x == 0)
      shortlist.set(0, shortlist.guess = token, 0, load_fresh<float>(raw + token) - log_sum, 0, 0);
  }
  if (threadIdx.x == 0) guess = shortlist.guess, proposal.total = total;
  // Each store to the host is a packet, so a warp makes one of them all.
  static_assert(sizeof(Shortlist) <= 32 * sizeof(int));
  __syncwarp();
  if (threadIdx.x < sizeof(Shortlist) / sizeof(int))
    reinterpret_cast<int*>(&proposal.shortlist)[threadIdx.x] =
        reinterpret_cast<const int*>(&shortlist)[threadIdx.x];
}
