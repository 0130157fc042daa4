// The inner loop of every matmul. Each of eight consumer warps unpacks 16 rows of weights from a
// stage of the ring, and multiplies TOKENS rows of the step by them.
//
// Defines: FORMAT_0..3 (every weight type in the launch), TOKENS, STAGES, HOPPER, USE_WGMMA
#pragma once
#include "activations.cuh"
#include "mma.cuh"
#include "pipeline.cuh"
#include "strip.cuh"
#include "wgmma.cuh"

constexpr int SUMS = TOKENS / 2;  // accumulators in a thread

// Which token and which of the block's 128 outputs a thread's i-th accumulator belongs to.
inline int token_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
inline int output_of(int i) { return warp() * 16 + lane() / 4 + i % 4 / 2 * 8; }

template <class Format>
constexpr int PIECE = 4 * Strip<Format>::BYTES;  // one chunk of a panel
constexpr int larger(int a, int b) { return a > b ? a : b; }
constexpr int LARGEST_PIECE =
    larger(larger(PIECE<FORMAT_0>, PIECE<FORMAT_1>), larger(PIECE<FORMAT_2>, PIECE<FORMAT_3>));
constexpr int INPUT_BYTES = TOKENS * CHUNK * sizeof(half);

struct Stages {
  u8 inputs[STAGES][INPUT_BYTES];
  u8 weights[STAGES][2][LARGEST_PIECE];  // a panel for each warpgroup
};

struct Matrices {
  const u8* matrix[4];
};

template <class T>
T pick(int index, T first, T second, T third, T fourth) {
  return index == 0 ? first : index == 1 ? second : index == 2 ? third : fourth;
}
inline int piece_bytes(int matrix) {
  return pick(matrix, PIECE<FORMAT_0>, PIECE<FORMAT_1>, PIECE<FORMAT_2>, PIECE<FORMAT_3>);
}
inline const u8* find_piece(const Matrices& m, int matrix, u64 piece) {
  return pick(matrix, m.matrix[0], m.matrix[1], m.matrix[2], m.matrix[3]) +
         piece * piece_bytes(matrix);
}

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

// Calls f(Format()) with the format of `matrix`. Each distinct one is compiled once.
inline void with_format(int matrix, auto f) {
  auto is = [&]<class Format>(Format) {
    return !SAME<Format, FORMAT_0> && pick(matrix, false, SAME<Format, FORMAT_1>,
                                           SAME<Format, FORMAT_2>, SAME<Format, FORMAT_3>);
  };
  if (is(FORMAT_1())) f(FORMAT_1());
  else if (!SAME<FORMAT_2, FORMAT_1> && is(FORMAT_2())) f(FORMAT_2());
  else if (!SAME<FORMAT_3, FORMAT_1> && !SAME<FORMAT_3, FORMAT_2> && is(FORMAT_3())) f(FORMAT_3());
  else f(FORMAT_0());
}

// A consumer's place in the ring. It releases a stage only once all that it loaded from there has
// been used: an arrival can overtake a load, and the copy engine waits for no load.
struct Reader : Cursor<STAGES> {
  int held = -1;

  void release(auto& shared) {
    if (held >= 0) shared.empty[held].arrive();
    held = -1;
  }
};

// Adds the next `chunks` stages of the ring to `sums`. `shared` has the stages and their barriers.
// FINELY interleaves unpacking and wgmma two steps at a time rather than four.
template <class Format, bool FINELY = false>
void multiply(auto& shared, Reader& at, int chunks, float (&sums)[SUMS]) {
  u32 strip_at = warp() / 4 * LARGEST_PIECE + warp() % 4 * Strip<Format>::BYTES;
  [[maybe_unused]] u32 input_at = sizeof(half) * tiled(lane() % 8, lane() / 8 * 8);
  asm volatile("" : "+r"(input_at));  // or it is worked out again for every chunk
#if USE_WGMMA
  if constexpr (FINELY) {
    asm volatile("" : "+r"(strip_at));
    pin(sums);
    wgmma_begin();  // or ptxas counts what set `sums` as part of the loop
  }
#endif
#pragma unroll 1
  for (int i = 0; i < chunks; ++i, at.advance()) {
    shared.full[at.stage].wait(at.parity);
    if (!USE_WGMMA) at.release(shared);
    Strip<Format> strip;
    strip.load(shared.stages.weights[at.stage][0] + strip_at);
    const u32 input = shared_address(shared.stages.inputs[at.stage]);
#if USE_WGMMA
#ifdef GATHERED
    publish_shared();  // cp.async wrote the inputs, and wgmma reads by another path
#endif
    constexpr int GROUP = FINELY ? 2 : 4, RUNNING = 4 / GROUP;  // steps; groups
    const u64 descriptor = swizzled_operand(input, 8 * CHUNK * sizeof(half));
#pragma unroll
    for (int first = 0; first < STEPS; first += GROUP) {
      // fp16 weights need no unpacking, so wgmma reads the very registers that they are loaded
      // into. Each group's must be loaded only now, when the last wgmma to read them is over.
      if (Format::LOW == 16 && first > 0) strip.load(shared.stages.weights[at.stage][0] + strip_at);
      uint4 a[GROUP];
#pragma unroll
      for (int j = 0; j < GROUP; ++j) a[j] = strip.fragment(first + j);
      if constexpr (FINELY)  // keeps the unpacking ahead of the fence
        for (uint4& f : a) asm volatile("" : "+r"(f.x), "+r"(f.y), "+r"(f.z), "+r"(f.w));
      wgmma_begin();
#pragma unroll
      for (int j = 0; j < GROUP; ++j)
        wgmma<TOKENS>(sums, a[j], descriptor + (first + j) / 4 * 64 + (first + j) % 4 * 2);
      wgmma_commit();
      wgmma_wait<RUNNING>();  // four steps run on while the next are unpacked
      if (first + GROUP == 4) at.release(shared);
    }
#else
#pragma unroll
    for (int step = 0; step < STEPS; step += 2) {
      const uint4 a0 = strip.fragment(step), a1 = strip.fragment(step + 1);
      const u32 row = input + (input_at ^ sizeof(half) * tiled(0, step * 16));
#pragma unroll
      for (int j = 0; j < TOKENS / 8; ++j) {
        const uint4 b = load_matrices(row + j * 8 * CHUNK * sizeof(half));
        mma(sums + 4 * j, a0, b.x, b.y);
        mma(sums + 4 * j, a1, b.z, b.w);
      }
    }
#endif
    at.held = at.stage;
    if (!HOPPER) at.release(shared);  // cp.async, unlike the copy engine, keeps its place in line
  }
#if USE_WGMMA
  wgmma_wait<0>();
  pin(sums);
  at.release(shared);
#endif
}
