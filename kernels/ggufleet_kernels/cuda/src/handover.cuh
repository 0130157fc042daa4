// Sums that one block leaves in global memory for another block of the same launch.
//
// Each word is its own flag, which saves the two round trips of a fence and a counter: the buffer
// holds zeros, a sum is stored inverted so that it is never zero, and its reader puts the zero
// back.
//
// The reader spins. That relies on blocks starting in the order of their indices, as they do on
// every NVIDIA GPU though CUDA does not promise it, and on room for eight of them at once.
#pragma once
#include "common.cuh"

// Only one NaN inverts to zero, and it becomes another NaN.
inline u32 flagged(float sum) { return max(~__float_as_uint(sum), 1u); }
inline float unflagged(u32 word) { return __uint_as_float(~word); }

inline void post_sums(float* to, float sum) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(flagged(sum)) : "memory");
}
inline void post_sums(float* to, float2 sums) {
  asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(flagged(sums.x)),
               "r"(flagged(sums.y))
               : "memory");
}
inline void post_sums(float* to, float4 sums) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to),
               "r"(flagged(sums.x)), "r"(flagged(sums.y)), "r"(flagged(sums.z)),
               "r"(flagged(sums.w))
               : "memory");
}

inline void look_at(const float* from, uint2& words) {
  asm volatile("ld.relaxed.gpu.global.v2.b32 {%0, %1}, [%2];"
               : "=r"(words.x), "=r"(words.y)
               : "l"(from)
               : "memory");
}
inline void look_at(const float* from, uint4& words) {
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from)
               : "memory");
}
// Zero if any is missing.
inline u32 least_of(uint4 w) { return min(min(w.x, w.y), min(w.z, w.w)); }

inline bool no_gap(int) { return false; }

// COUNT times four sums, APART floats from each other, that each lane of a warp expects. Those
// `after_gap` lie one place further on.
template <int COUNT, int APART, bool after_gap(int) = no_gap>
struct Expected {
  float* from;
  uint4 words[COUNT];

  float* place(int i) const { return from + (i + after_gap(i)) * APART; }
  // Whether any lane of the warp lacks a sum.
  bool any_missing() const {
    u32 least = ~0u;
#pragma unroll
    for (const uint4& w : words) least = min(least, least_of(w));
    return __any_sync(ALL_LANES, least == 0);
  }
  // Starts the loads and takes nothing, so any warp may look.
  void look() {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) look_at(place(i), words[i]);
  }
  // After a look, waits for them all and calls f(i, sums) for each in turn.
  void take(auto f) {
    while (any_missing()) look();
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const uint4 w = words[i];
      store(place(i), float4{});
      f(i, float4{unflagged(w.x), unflagged(w.y), unflagged(w.z), unflagged(w.w)});
    }
  }
};
