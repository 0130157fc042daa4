// How the blocks of matmul.cu that share a tile hand their splits' sums over, and add them up.
//
// Defines: BLOCKS, RESIDENT, and those of panel.cuh
#pragma once
#include "handover.cuh"
#include "panel.cuh"

// With few rows latency matters, so sums lie as the epilogue takes them: [row][split][output].
// With many it is the number of stores, so they lie as the tensor cores leave them, and a warp
// stores 512 bytes in one piece: [8 rows][split][tile][thread][4].
constexpr bool IN_FRAGMENTS = BLOCKS > 1 && USE_WGMMA;
constexpr int OUTPUTS = TILES * 128;

// Each block finishes a share of the rows, eight in a round. The first falls to the block that
// starts last, and with few rows the others leave at once, which makes room for the next kernel.
constexpr int ROUNDS = ceil_div(TOKENS, BLOCKS* WARPS);
inline int share() { return BLOCKS > 1 ? BLOCKS - 1 - blockIdx.x : 0; }

// A block with one split hands no fragments to itself, and keeps those of its share in registers.
constexpr bool KEEPS = IN_FRAGMENTS && BLOCKS == SPLITS;
using Kept = float4[ROUNDS];

inline float* place_in_row(float* handed, int row, int split, int output) {
  return handed + (u64(row) * SPLITS + split) * OUTPUTS + blockIdx.z * 128 + output;
}
inline float* place_of_fragment(float* handed, int first_row, int split) {
  return handed + (u64(first_row) * SPLITS + 8 * split) * OUTPUTS +
         4 * (blockIdx.z * CONSUMERS + threadIdx.x);
}

// Hands over a thread's sums of one split, for `count` rows from `first`.
inline void post_split(float* handed, int first, int count, int split, const float (&sums)[SUMS],
                       Kept& kept) {
  if constexpr (IN_FRAGMENTS) {
    float* place = place_of_fragment(handed, first, split);
#pragma unroll
    for (int i = 0; i < SUMS / 4; ++i) {
      const float4 fragment = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
      const bool own = KEEPS && i / ROUNDS == share();
      if (own || i < ROUNDS) kept[i % ROUNDS] = fragment;
      if (!own && 8 * i < count) post_sums(place + 8 * i * SPLITS * OUTPUTS, fragment);
    }
  } else {
    float* corner = place_in_row(handed, first + token_of(0), split, output_of(0));
#pragma unroll
    for (int i = 0; i < SUMS; ++i) {
      const int apart =
          (token_of(i) - token_of(0)) * SPLITS * OUTPUTS + output_of(i) - output_of(0);
      if (token_of(i) < count) post_sums(corner + apart, sums[i]);
    }
  }
}

// Four sums from every split. Converting them waits for them all, and adds them up.
struct SplitSums : Expected<SPLITS, OUTPUTS> {
  operator float4() {
    float4 total;
    take([&](int split, float4 sums) { total = split ? total + sums : sums; });
    return total;
  }
};

// Starts to load a lane's four outputs of a row.
inline auto look_at_row(float* handed, int row) {
  SplitSums sums{{place_in_row(handed, row, 0, 4 * lane())}};
  sums.look();
  return sums;
}

constexpr int HANDED = SPLITS - KEEPS;
inline bool after_kept(int i) { return KEEPS && i >= blockIdx.x; }

// A fragment from every split that is not kept.
struct Fragments : Expected<HANDED, 8 * OUTPUTS, after_kept> {
  // After a look, waits for them all, and adds them up with `kept` in its turn.
  float4 total(float4 kept) {
    float4 total;
    take([&](int i, float4 other) {
      const float4 next = after_kept(i) ? kept : other;
      if (after_kept(i)) kept = other;
      total = i ? total + next : next;
    });
    return KEEPS ? total + kept : total;
  }
};

// All consumers add up `count` rows from `first`, eight in a round, into shared memory.
void add_fragments(auto& totals, float* handed, int first, int count, const Kept& kept) {
  constexpr int LOADS = RESIDENT > 1 ? 8 : TOKENS == 128 ? 24 : 16;  // that fit the registers
  constexpr int BATCH = larger(LOADS / HANDED, 1);
#pragma unroll
  for (int i = 0; i < ROUNDS; i += BATCH) {
    Fragments sums[BATCH];
#pragma unroll
    for (int j = 0; j < BATCH && i + j < ROUNDS; ++j) {
      sums[j].from = place_of_fragment(handed, first + min(8 * (i + j), (count - 1) & -8), 0);
      sums[j].look();
    }
    if (i == 0) sync_threads<CONSUMERS>();  // the totals overwrite the ring
#pragma unroll
    for (int j = 0; j < BATCH && i + j < ROUNDS; ++j) {
      if (8 * (i + j) >= count) return;
      const float4 total = sums[j].total(kept[i + j]);
#pragma unroll
      for (int k = 0; k < 4; ++k)
        totals[token_of(4 * (i + j) + k)][output_of(k)] =
            pick(k, total.x, total.y, total.z, total.w);
    }
  }
}
