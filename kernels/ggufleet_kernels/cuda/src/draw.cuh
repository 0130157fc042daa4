// The arithmetic of a draw from a row of logits, for a whole block: see ggufleet.sampling.
//
// Defines: THREADS, TOKENS (a multiple of 4), GREEDY_BELOW
#pragma once
#include "step.cuh"

// Orders floats as unsigned integers. Adding 0 makes -0 equal to 0.
inline u32 ordered(float value) {
  const u32 bits = __float_as_uint(value + 0.0f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
inline float from_ordered(u32 bits) {
  return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}

// A value and its token as one integer. The larger has the higher value, or else the lower id.
using Ranked = u64;
inline Ranked ranked(float value, int token) { return u64(ordered(value)) << 32 | u32(~token); }
inline float value_of(Ranked r) { return from_ordered(r >> 32); }
inline int token_of(Ranked r) { return ~u32(r); }

// Calls f(token, logit) for this thread's share of [begin, end), with four loads in flight.
template <class F>
void each_logit(const float* logits, int begin, int end, F f) {
  for (int first = begin + threadIdx.x * 4; first < end; first += 4 * THREADS * 4) {
    float4 v[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      v[i] = load_fresh<float4>(logits + min(first + i * THREADS * 4, end - 4));
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (const int at = first + i * THREADS * 4; at < end)
        f(at, v[i].x), f(at + 1, v[i].y), f(at + 2, v[i].z), f(at + 3, v[i].w);
  }
}

inline u32 mix32(u32 x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}
inline u64 mix64(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

struct Draw {
  u64 key;
  float inverse_temperature;
  bool greedy;

  explicit Draw(Sampling s)
      : key(mix64((u64(s.key_high) << 32 | s.key_low) + s.position * 0x9e3779b97f4a7c15)),
        inverse_temperature(1 / max(s.temperature, GREEDY_BELOW)),
        greedy(s.temperature < GREEDY_BELOW) {}

  float weight(float logit, float top) const { return __expf((logit - top) * inverse_temperature); }
};

// Finds the token with the highest `logit / temperature + noise`.
//
// Tokens meet in groups that depend on masks and cuts, so which of two wins must depend on those
// two alone. Their scores are therefore doubles, with no top logit subtracted to change the
// rounding.
class Contest {
  static constexpr u32 TOKEN_MASK = (1 << 21) - 1;
  static_assert(TOKENS <= TOKEN_MASK);
  const Draw& draw;
  const float top;
  float to_beat = -3;  // relative to `top`, whose token scores more whatever its noise
  u64 best;            // a score's leading bits, then the token as in Ranked

 public:
  // `leader` has the highest logit of all that will enter, and wins if none of those is finite.
  Contest(const Draw& draw, Ranked leader)
      : draw(draw), top(value_of(leader)), best(leader & TOKEN_MASK) {}

  void enter(int token, float logit) {
    const float scaled = (logit - top) * draw.inverse_temperature;
    const u32 bits = mix32(mix32(token ^ u32(draw.key)) + u32(draw.key >> 32));
    // Noise is below -log(uniform), which rules out nearly every token without a logarithm.
    if (!(scaled + (__clz(bits) + 1) * 0.7f >= to_beat)) return;
    const float noise = -logf(-log1pf(-min((float(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f)));
    to_beat = max(to_beat, scaled + noise);
    const u64 score = __double_as_longlong(double(logit) * draw.inverse_temperature + noise);
    const u64 order = score >> 63 ? ~score : score | 1ull << 63;
    best = max(best, (order | TOKEN_MASK) - token);
  }
  // Every thread of the block must call this.
  int winner() const { return ~block_reduce<THREADS>(best, Max()) & TOKEN_MASK; }
};

// The weight of the k top-ranked tokens. Finds the k-th logit a byte at a time, by counting.
inline float top_k_weight(const float* logits, const Draw& draw, float top, int k) {
  __shared__ int counts[256], found[2];
  u32 kth = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < 256) counts[threadIdx.x] = 0;
    __syncthreads();
    each_logit(logits, 0, TOKENS, [&](int, float logit) {
      if (const u32 rest = (ordered(logit) ^ kth) >> shift; rest < 256) atomicAdd(counts + rest, 1);
    });
    __syncthreads();
    if (threadIdx.x < 256) {
      int above = 0;
      for (int byte = 255; byte > threadIdx.x; --byte) above += counts[byte];
      if (above < k && k <= above + counts[threadIdx.x]) found[0] = threadIdx.x, found[1] = above;
    }
    __syncthreads();
    kth |= u32(found[0]) << shift, k -= found[1];
  }
  float weight = 0;
  each_logit(logits, 0, TOKENS, [&](int, float logit) {
    if (ordered(logit) > kth) weight += draw.weight(logit, top);
  });
  return block_reduce(weight, Add()) + k * draw.weight(from_ordered(kth), top);
}
