// GGUF's weight types, but for those in formats_grid.cuh. Each is integer codes plus scales, and
// defines three functions:
//
//   code(block, i)         the code of a GGUF block's i-th weight, from 0 up
//   header(row, k, word)   the scales of the 128 weights from column k, as HEADER words
//   weights(q, header, k)  two weights from their codes' values q, in the 8 columns from k (< 128)
//
// The first two run once, on loading. The third is the inner loop of every matmul.
#pragma once
#include "common.cuh"

// One row of a matrix as the file has it. Past the matrix's edge it reads as zeros.
template <class Format>
struct FileRow {
  const u8* data;
  int columns;
  const u8* zeros;
  const u8* block(int k) const {
    return k < columns ? data + k / Format::BLOCK * Format::BYTES : zeros;
  }
};

inline u32 read16(const u8* p) { return p[0] | p[1] << 8; }
inline u32 read32(const u8* p) { return read16(p) | read16(p + 2) << 16; }
// 32 nibbles in 16 bytes: all the low ones, then all the high ones.
inline u32 nibble(const u8* p, int i) { return p[i % 16] >> i / 16 * 4 & 15; }

// __byte_perm, less the instruction that it spends to make sure that the selectors are under 8.
inline u32 permute(u32 low, u32 high, u32 selectors) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selectors) : "r"(low), "r"(high));
  return selectors;
}
// The bytes of a constant table that the four low nibbles of `indices` pick. threadIdx.z is zero in
// every kernel. It makes ptxas keep the table in a register, and not rebuild it for each look-up.
inline u32 look_up_bytes(u64 table, u32 indices) {
  return permute(u32(table) + threadIdx.z, table >> 32, indices);
}

// How Strip turns a code into the value q.
enum class Coding {
  LINEAR,          // the code less ZERO
  IQ4,             // an entry of iq4_values()
  SIGN_MAGNITUDE,  // an entry of the format's Magnitudes, negated if the code has SIGN_BIT
};
constexpr u32 SIGN_BIT = 8;

// Up to eight values NUMERATORS / DENOMINATOR, as tables for a byte permute. Each must be exact and
// normal in fp16.
template <int DENOMINATOR, int... NUMERATORS>
struct MagnitudeTable {
  static constexpr u32 fp16_bits(double value) {
    u32 exponent = 15;
    if (value == 0) return 0;
    for (; value < 1; value *= 2) --exponent;
    for (; value >= 2; value /= 2) ++exponent;
    return exponent << 10 | u32((value - 1) * 1024);
  }
  // One byte of every value's fp16.
  template <int BYTE>
  static constexpr u64 BYTES = [] {
    u64 bytes = 0, at = 0;
    ((bytes |= u64(fp16_bits(double(NUMERATORS) / DENOMINATOR) >> 8 * BYTE & 255) << 8 * at++),
     ...);
    return bytes;
  }();

  // That byte of the four values that the low nibbles of `indices` pick.
  template <int BYTE>
  static u32 look_up(u32 indices) {
    return BYTES<BYTE> ? look_up_bytes(BYTES<BYTE>, indices) : 0;
  }
};

template <int BLOCK_, int BYTES_, int LOW_, int HIGH_, int ZERO_, int HEADER_>
struct Layout {
  static constexpr int BLOCK = BLOCK_, BYTES = BYTES_;  // weights and bytes in a GGUF block
  static constexpr int LOW = LOW_, HIGH = HIGH_;        // a code's bits, kept in two planes
  static constexpr int ZERO = ZERO_, HEADER = HEADER_;
  static constexpr Coding CODING = Coding::LINEAR;
};

// Floats are rounded to fp16, and the "code" is that number's bits.
template <int BYTES>
struct Floats : Layout<1, BYTES, 16, 0, 0, 0> {
  static u32 header(auto, int, int) { return 0; }
  static half2 weights(half2 q, const u32*, int) { return q; }
};
struct F16 : Floats<2> {
  static u32 code(const u8* b, int) { return read16(b); }
};
struct BF16 : Floats<2> {
  static u32 code(const u8* b, int) { return to_half2(__uint_as_float(read16(b) << 16), 0); }
};
struct F32 : Floats<4> {
  static u32 code(const u8* b, int) { return to_half2(__uint_as_float(read32(b)), 0); }
};

// d * q, with an fp16 d for every 32 weights.
template <int BYTES, int LOW, int HIGH, int ZERO>
struct Scaled : Layout<32, BYTES, LOW, HIGH, ZERO, 2> {
  static u32 header(auto row, int k, int word) {
    return read16(row.block(k + 64 * word)) | read16(row.block(k + 64 * word + 32)) << 16;
  }
  static half2 weights(half2 q, const u32* h, int k) { return hmul(q, twice(h[k / 64], k & 32)); }
};
struct Q8_0 : Scaled<34, 8, 0, 128> {
  static u32 code(const u8* b, int i) { return b[2 + i] ^ 128; }
};
struct Q4_0 : Scaled<18, 4, 0, 8> {
  static u32 code(const u8* b, int i) { return nibble(b + 2, i); }
};
struct Q5_0 : Scaled<22, 4, 1, 16> {
  static u32 code(const u8* b, int i) { return nibble(b + 6, i) | (read32(b + 2) >> i & 1) << 4; }
};
struct IQ4_NL : Q4_0 {
  static constexpr Coding CODING = Coding::IQ4;
};

// A power of two times a 4-bit float, with an exponent for every 32 weights. The header has each
// scale as the high byte of an fp16, times 8 so that it spans 2^-19 to 2^12. A smaller scale
// becomes zero, and a larger one, whose weights would overflow fp16, becomes infinite.
struct MXFP4 : Layout<32, 17, 4, 0, 0, 1> {
  static constexpr Coding CODING = Coding::SIGN_MAGNITUDE;
  using Magnitudes = MagnitudeTable<8, 0, 1, 2, 3, 4, 6, 8, 12>;
  static u32 code(const u8* b, int i) { return nibble(b + 1, i); }
  static u32 header(auto row, int k, int) {
    u32 bytes = 0;
    for (int i = 0; i < 4; ++i) {
      const float scale = __uint_as_float(u32(row.block(k + 32 * i)[0]) << 23) / 2;
      bytes |= to_half2(8 * scale, 0) >> 8 << 8 * i;
    }
    return bytes;
  }
  static half2 weights(half2 q, const u32* h, int k) {
    return hmul(q, twice(__byte_perm(h[0], 0, k < 64 ? 0x1404 : 0x3424), k & 32));
  }
};

inline half2 scale_and_shift(half2 q, half2 pair) {
  return hfma(q, twice(pair, 0), twice(pair, 1));
}

// d * q + m, with fp16 d and m for every 32 weights.
template <int BYTES, int HIGH>
struct Shifted : Layout<32, BYTES, 4, HIGH, 0, 4> {
  static u32 header(auto row, int k, int word) { return read32(row.block(k + 32 * word)); }
  static half2 weights(half2 q, const u32* h, int k) { return scale_and_shift(q, h[k / 32]); }
};
struct Q4_1 : Shifted<20, 0> {
  static u32 code(const u8* b, int i) { return nibble(b + 4, i); }
};
struct Q5_1 : Shifted<24, 1> {
  static u32 code(const u8* b, int i) { return nibble(b + 8, i) | (read32(b + 4) >> i & 1) << 4; }
};

constexpr half2 NEGATE_HIGH = 0x80000000;

// d * s * q - dmin * m, with 6-bit s and m for every 32 weights. The header is (d, -dmin), then
// the pairs (s, m) widened to bytes.
template <int BYTES, int HIGH>
struct ShiftedK : Layout<256, BYTES, 4, HIGH, 0, 3> {
  static u32 low_code(const u8* codes, int i) {
    return codes[i / 64 * 32 + i % 32] >> (i & 32) / 8 & 15;
  }
  static u32 pair(const u8* s, int j) {
    if (j < 4) return (s[j] & 63) | (s[j + 4] & 63) << 8;
    return ((s[j + 4] & 15) | s[j - 4] >> 6 << 4) | (s[j + 4] >> 4 | s[j] >> 6 << 4) << 8;
  }
  static u32 header(auto row, int k, int word) {
    const u8* b = row.block(k);
    const int j = k % 256 / 32 + 2 * (word - 1);
    return word == 0 ? read32(b) ^ NEGATE_HIGH : pair(b + 4, j) | pair(b + 4, j + 1) << 16;
  }
  static half2 weights(half2 q, const u32* h, int k) {
    const int byte = k / 32 % 2 * 2;
    // (1024 + s) d - 1024 d is rounded once, as s d is. A d of 64 would overflow, as its weights
    // do.
    const half2 biased = biased_bytes(h[1 + k / 64], byte, byte + 1);
    return scale_and_shift(q, hfma(biased, h[0], hmul(h[0], FP16_1024 | 0x80008000)));
  }
};
struct Q4_K : ShiftedK<144, 0> {
  static u32 code(const u8* b, int i) { return low_code(b + 16, i); }
};
struct Q5_K : ShiftedK<176, 1> {
  static u32 code(const u8* b, int i) {
    return low_code(b + 48, i) | (b[16 + i % 32] >> i / 32 & 1) << 4;
  }
};

inline u32 two_bits(const u8* p, int i) { return p[i / 128 * 32 + i % 32] >> i % 128 / 32 * 2 & 3; }

// The same with 4-bit s and m for every 16 weights, which share a byte here as in the file.
struct Q2_K : Layout<256, 84, 2, 0, 0, 3> {
  static u32 code(const u8* b, int i) { return two_bits(b + 16, i); }
  static u32 header(auto row, int k, int word) {
    const u8* b = row.block(k);
    return word == 0 ? read32(b + 80) ^ NEGATE_HIGH : read32(b + k % 256 / 16 + 4 * (word - 1));
  }
  static half2 weights(half2 q, const u32* h, int k) {
    const u32 word = h[1 + k / 64], both = __byte_perm(word, word >> 4, k / 16 % 4 * 0x101 + 0x400);
    return scale_and_shift(q, hmul(h[0], hsub(and_or(both, 0xf000f, FP16_1024), FP16_1024)));
  }
};

// d * s * q, with a signed s for every RUN weights. The header is d, then s + 128 as bytes.
template <class Self, int BYTES, int LOW, int HIGH, int ZERO, int RUN, int D_AT>
struct ScaledK : Layout<256, BYTES, LOW, HIGH, ZERO, 1 + 32 / RUN> {
  static u32 header(auto row, int k, int word) {
    const u8* b = row.block(k);
    if (word == 0) return read16(b + D_AT) * 0x10001;
    u32 bytes = 0;
    for (int i = 0; i < 4; ++i)
      bytes |= u32(Self::scale(b, k % 256 / RUN + 4 * (word - 1) + i) + 128) << 8 * i;
    return bytes;
  }
  static half2 weights(half2 q, const u32* h, int k) {
    const int j = k / RUN;
    return hmul(q, twice(hmul(h[0], two_bytes(h[1 + j / 4], j & 2, (j & 2) + 1, 128)), j & 1));
  }
};
struct Q3_K : ScaledK<Q3_K, 110, 2, 1, 4, 16, 108> {
  static u32 code(const u8* b, int i) {
    return two_bits(b + 32, i) | (b[i % 32] >> i / 32 & 1) << 2;
  }
  static int scale(const u8* b, int j) {
    return ((b[96 + j % 8] >> j / 8 * 4 & 15) | (b[104 + j % 4] >> j / 4 * 2 & 3) << 4) - 32;
  }
};
struct Q6_K : ScaledK<Q6_K, 210, 4, 2, 32, 16, 208> {
  static u32 code(const u8* b, int i) {
    return (b[i / 128 * 64 + i % 64] >> (i & 64) / 16 & 15) | two_bits(b + 128, i) << 4;
  }
  static int scale(const u8* b, int j) { return static_cast<signed char>(b[192 + j]); }
};
struct IQ4_XS : ScaledK<IQ4_XS, 136, 4, 0, 0, 32, 0> {
  static constexpr Coding CODING = Coding::IQ4;
  static u32 code(const u8* b, int i) { return nibble(b + 8 + i / 32 * 16, i % 32); }
  static int scale(const u8* b, int j) {
    return int((b[4 + j / 2] >> j % 2 * 4 & 15) | (read16(b + 2) >> 2 * j & 3) << 4) - 32;
  }
};

// IQ4's values, plus 128, for the four codes in the low or the high 16 bits of `codes`.
inline u32 iq4_values(u32 codes, bool high) {
  const u32 indices = and_or(codes, 0x77777777, 0) >> 16 * high;
  return permute(look_up_bytes(0x766a5d4f3f2d1801, indices),
                 look_up_bytes(0xf1d9c5b5a6998d81, indices),
                 and_or(codes >> 1, 0x44444444, 0x32103210) >> 16 * high);
}
