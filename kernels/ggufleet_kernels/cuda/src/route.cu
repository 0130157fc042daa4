// Chooses each row's experts, a warp to a row. The last block to finish then sorts them into
// buckets, so that the host reads nothing and a step stays one graph. Latency bounds it.
//
// Defines: WARPS, ONE_BLOCK, SHARED_ROUTER (whether the shared expert has one), SCALED, EPSILON,
// and those of routing.cuh and activations.cuh
#include "activations.cuh"
#include "gating.cuh"
#include "routing.cuh"
#include "step.cuh"

constexpr int THREADS = 32 * WARPS, EACH = ceil_div(EXPERTS, 32);
constexpr int SHARED_LOGIT = round_up(EXPERTS, 128), ROW_SIZE = SHARED_LOGIT + 128 * SHARED_ROUTER;

// Orders floats as unsigned integers, and leaves 0 to stand for an expert that is taken.
inline u32 to_key(float logit) {
  const u32 bits = __float_as_uint(logit + 0.f);  // -0 ties with 0
  return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}
inline float from_key(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// Lane n returns the row's nth route.
inline Member choose(int row, const float* logits, const float* scales, const RowStats& stats) {
  u32 keys[EACH];
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const int expert = 32 * i + lane();
    keys[i] = expert < EXPERTS ? to_key(load_fresh<float>(logits + expert)) : 0;
  }
  const float shared_weight = SHARED_ROUTER ? sigmoid(load_fresh<float>(logits + SHARED_LOGIT)) : 1;
  Member member = {row * ROUTES + lane(), EXPERTS, stats.norm_factor(EPSILON)};

  u32 own = 0;
#pragma unroll
  for (int nth = 0; nth < USED; ++nth) {
    u32 best = 0, lowest = ~0u;
#pragma unroll
    for (const u32 key : keys) best = max(best, key);
    best = __reduce_max_sync(ALL_LANES, best);
#pragma unroll
    for (int i = EACH - 1; i >= 0; --i) lowest = keys[i] == best ? 32 * i + lane() : lowest;
    lowest = __reduce_min_sync(ALL_LANES, lowest);
#pragma unroll
    for (int i = 0; i < EACH; ++i) keys[i] = lowest == 32 * i + lane() ? 0 : keys[i];
    if (lane() == nth) own = best, member.expert = lowest;
  }
  const float top = from_key(__shfl_sync(ALL_LANES, own, 0));
  const float share = lane() < USED ? fast_exp2((from_key(own) - top) * LOG2_E) : 0;
  member.weight = share / warp_reduce(share, Add());
  if (lane() >= USED) member.weight = shared_weight;
  else if (SCALED) member.weight *= load_constant<float>(scales + member.expert);
  return member;
}

// Writes the head of every bucket, and turns each expert's count into its first place in them.
// The shared expert's `first` buckets come before all these.
inline void lay_out(int (&counts)[EXPERTS], int first, Bucket* buckets) {
  int own[EACH], total = 0;
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    own[i] = EACH * lane() + i < EXPERTS ? counts[EACH * lane() + i] : 0;
    total += ceil_div(own[i], TOKENS);
  }
  int end = total;
#pragma unroll
  for (int step = 1; step < 32; step *= 2)
    if (const int before = __shfl_up_sync(ALL_LANES, end, step); lane() >= step) end += before;
  int bucket = first + end - total;
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    if (own[i]) counts[EACH * lane() + i] = bucket * TOKENS;
    for (int left = own[i]; left > 0; left -= TOKENS)
      store(buckets + bucket++, int2{EACH * lane() + i, min(left, TOKENS)});
  }
  for (int i = __shfl_sync(ALL_LANES, bucket, 31) + lane(); i < BUCKETS; i += 32)
    buckets[i].count = 0;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    route(const Step* step, const float* logits, const float* scales, const RowStats* stats,
          Member* members, u32* counter, Bucket* buckets) {
  __shared__ int counts[EXPERTS];
  const int rows = step->rows, row = blockIdx.x * WARPS + uniform_warp();
  for (int i = threadIdx.x; i < EXPERTS; i += THREADS) counts[i] = 0;
  __syncthreads();
  let_next_kernel_start();
  wait_for_previous_kernel();

  Member member;
  const bool chose = row < rows && lane() < ROUTES;
  if (row < rows) member = choose(row, logits + u64(row) * ROW_SIZE, scales, stats[row]);
  if constexpr (!ONE_BLOCK) {
    if (chose) members[member.index] = member;
    if (!last_to_arrive<THREADS>(counter, gridDim.x)) return;
  }
  auto each_member = [&](auto f) {
    if constexpr (ONE_BLOCK) {
      if (chose) f(member);
    } else {
#pragma unroll 4
      for (int i = threadIdx.x; i < rows * ROUTES; i += THREADS) {
        store(&member, load_fresh<uint4>(members + i));
        f(member);
      }
    }
  };

  each_member([&](Member m) {
    if (m.expert < EXPERTS) atomicAdd(counts + m.expert, 1);
  });
  __syncthreads();
  const int shared_buckets = ROUTES > USED ? ceil_div(rows, TOKENS) : 0;
  for (int i = threadIdx.x; i < shared_buckets; i += THREADS)
    store(buckets + i, int2{EXPERTS, min(rows - i * TOKENS, TOKENS)});
  if (warp() == 0) lay_out(counts, shared_buckets, buckets);
  __syncthreads();
  each_member([&](Member m) {
    const int place = m.expert < EXPERTS ? atomicAdd(counts + m.expert, 1) : m.index / ROUTES;
    buckets[place / TOKENS].members[place % TOKENS] = m;
  });
}
