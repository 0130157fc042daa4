// The IQ1, IQ2 and IQ3 weight types, whose files store indices into a grid of 4 or 8 weights an
// entry. formats.cuh says what a type defines; here `code` also takes the grid.
//
// The grid is looked up once, on loading, and each weight gets a code of its own. That takes 0.7 to
// 1.2 more bits a weight than the file, but a matmul then decodes in registers, as for any other
// type. Random reads of a grid in shared memory would conflict on its banks, in the inner loop.
#pragma once
#include "formats.cuh"

// A grid with a decimal digit for each weight: its rank among the grid's distinct values.
struct Grid {
  const char* digits;
  // For the i-th weight of a block, which lies in `entry`.
  template <int ENTRY_WEIGHTS>
  u32 rank(u32 entry, int i) const {
    return digits[entry * ENTRY_WEIGHTS + i % ENTRY_WEIGHTS] - '0';
  }
};

// The j-th field of BITS bits, counting from the low end of the first byte.
template <int BITS>
u32 field(const u8* p, int j) {
  return p[j * BITS / 8] >> j * BITS % 8 & (1 << BITS) - 1;
}
// The sign of weight i, where seven bits are stored for eight weights and the minuses are even.
inline u32 even_sign(u32 stored, int i) {
  return (i % 8 < 7 ? stored >> i % 8 : __popc(stored & 127)) & 1;
}
// The same, where a word has the signs of 32 weights and then their scale.
inline u32 word_sign(u32 word, int i) { return even_sign(word >> i / 8 % 4 * 7, i); }

// Scales are d * (2 s + 1), with a nibble s for every RUN weights. A header word has four nibbles
// in its bytes 0 and 2, so that one mask gives two of them as fp16. Its bytes 1 and 3 hold d in the
// first word, and Self::spare() in the second.
template <class Self, int BYTES, int LOW, int HIGH, int ZERO, int RUN>
struct OddScaled : Layout<256, BYTES, LOW, HIGH, ZERO, 32 / RUN> {
  static u32 d(const u8* b) { return read16(b); }
  static u32 spare(const u8*, int) { return 0; }
  static u32 header(auto row, int k, int word) {
    const u8* b = row.block(k);
    u32 bits = __byte_perm(word == 0 ? Self::d(b) : Self::spare(b, k % 256), 0, 0x1404);
    for (int j = 0; j < 4; ++j)
      bits |= Self::scale(b, k % 256 / RUN + 4 * word + j) << (j % 2 * 16 + j / 2 * 4);
    return bits;
  }

  // The nibble of column k's run and that of its neighbour, each at the bottom of 16 bits.
  static u32 nibbles(const u32* h, int k) { return h[k / RUN / 4] >> k / RUN / 2 % 2 * 4; }
  // The scales of those two runs, where s is `mask` of its nibble.
  static half2 scales(const u32* h, int k, u32 mask = 15) {
    constexpr half2 MINUS_2047 = 0xe7ffe7ff;
    const half2 odd = hfma(and_or(nibbles(h, k), mask * 0x10001, FP16_1024), TWO, MINUS_2047);
    return hmul(odd, __byte_perm(h[0], 0, 0x3131));
  }
  // Column k's own half of such a pair, twice.
  static half2 own(half2 pair, int k) { return twice(pair, k / RUN % 2); }
  static constexpr half2 TWO = 0x40004000;
};

// The values are the odd numbers from -15 to 15, or 2 q + 1, so they need no table.
struct IQ3_S : OddScaled<IQ3_S, 110, 4, 0, 8, 32> {
  static u32 code(const u8* b, int i, Grid grid) {
    const u32 rank = grid.rank<4>(b[2 + i / 4] | field<1>(b + 66, i / 4) << 8, i);
    return field<1>(b + 74, i) ? 7 - rank : 8 + rank;
  }
  static u32 scale(const u8* b, int j) { return field<4>(b + 106, j); }
  static half2 weights(half2 q, const u32* h, int k) {
    return hfma(q, own(hmul(scales(h, k), TWO), k), own(scales(h, k), k));
  }
};

// A scale times a signed magnitude. The type's constant factor is in its table of magnitudes.
template <class Self, int BYTES, int LOW, int HIGH, int RUN>
struct SignedGrid : OddScaled<Self, BYTES, LOW, HIGH, 0, RUN> {
  static constexpr Coding CODING = Coding::SIGN_MAGNITUDE;
  static half2 weights(half2 q, const u32* h, int k) {
    return hmul(q, Self::own(Self::scales(h, k), k));
  }
};
struct IQ3_XXS : SignedGrid<IQ3_XXS, 98, 4, 0, 32> {
  using Magnitudes = MagnitudeTable<4, 4, 12, 20, 28, 36, 44, 52, 62>;
  static u32 word(const u8* b, int j) { return read32(b + 66 + 4 * j); }
  static u32 code(const u8* b, int i, Grid grid) {
    return grid.rank<4>(b[2 + i / 4], i) | word_sign(word(b, i / 32), i) * SIGN_BIT;
  }
  static u32 scale(const u8* b, int j) { return word(b, j) >> 28; }
};

template <class Self, int BYTES, int RUN>
struct IQ2 : SignedGrid<Self, BYTES, 2, 1, RUN> {
  using Magnitudes = MagnitudeTable<8, 8, 25, 43>;
};
struct IQ2_S : IQ2<IQ2_S, 82, 16> {
  static u32 code(const u8* b, int i, Grid grid) {
    const u32 entry = b[2 + i / 8] | field<2>(b + 66, i / 8) << 8;
    return grid.rank<8>(entry, i) | field<1>(b + 34, i) * SIGN_BIT;
  }
  static u32 scale(const u8* b, int j) { return field<4>(b + 74, j); }
};
struct IQ2_XS : IQ2<IQ2_XS, 74, 16> {
  static u32 code(const u8* b, int i, Grid grid) {
    const u32 bits = read16(b + 2 + i / 8 * 2);
    return grid.rank<8>(bits & 511, i) | even_sign(bits >> 9, i) * SIGN_BIT;
  }
  static u32 scale(const u8* b, int j) { return field<4>(b + 66, j); }
};
struct IQ2_XXS : IQ2<IQ2_XXS, 66, 32> {
  static u32 word(const u8* b, int j) { return read32(b + 6 + 8 * j); }
  static u32 code(const u8* b, int i, Grid grid) {
    const u32 entry = b[2 + i / 32 * 8 + i / 8 % 4];
    return grid.rank<8>(entry, i) | word_sign(word(b, i / 32), i) * SIGN_BIT;
  }
  static u32 scale(const u8* b, int j) { return word(b, j) >> 28; }
};

// The IQ1 types are scale * (q + delta), where q is -1, 0 or 1 and delta is an eighth with a sign.
// This gives two deltas, from the top bit of each half of `signs`.
inline half2 iq1_deltas(u32 signs) { return and_or(signs, 0x80008000, 0x30003000); }

// A delta's sign is the top bit of its run's nibble.
struct IQ1_S : OddScaled<IQ1_S, 50, 2, 0, 1, 32> {
  static u32 run(const u8* b, int j) { return read16(b + 34 + 2 * j); }
  static u32 code(const u8* b, int i, Grid grid) {
    return grid.rank<8>(b[2 + i / 8] | (run(b, i / 32) >> i / 8 % 4 * 3 & 7) << 8, i);
  }
  static u32 scale(const u8* b, int j) { return run(b, j) >> 12; }
  static half2 weights(half2 q, const u32* h, int k) {
    const half2 scale = scales(h, k, 7), shift = hmul(scale, iq1_deltas(nibbles(h, k) << 12));
    return hfma(q, own(scale, k), own(shift, k));
  }
};

// Every 8 weights have a delta. The header's spare bytes have the signs of the first and of the
// second 8 in each run, from the top bit down.
struct IQ1_M : OddScaled<IQ1_M, 56, 2, 0, 1, 16> {
  static u32 code(const u8* b, int i, Grid grid) {
    return grid.rank<8>(b[i / 8] | (field<4>(b + 32, i / 8) & 7) << 8, i);
  }
  static u32 d(const u8* b) {
    return b[49] >> 4 | b[51] >> 4 << 4 | b[53] >> 4 << 8 | b[55] >> 4 << 12;
  }
  static u32 scale(const u8* b, int j) { return read16(b + 48 + j / 4 * 2) >> j % 4 * 3 & 7; }
  static u32 spare(const u8* b, int k) {
    u32 signs = 0;
    for (int j = 0; j < 16; ++j)
      signs |= field<4>(b + 32, k / 8 + j) >> 3 << (j % 2 * 8 + 7 - j / 2);
    return signs;
  }
  static half2 weights(half2 q, const u32* h, int k) {
    const half2 scale = own(scales(h, k), k);
    return hfma(q, scale, twice(hmul(scale, iq1_deltas(h[1] << k / 16)), k & 8));
  }
};
