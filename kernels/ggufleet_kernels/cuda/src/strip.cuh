// How weights lie on the device.
//
// A strip is 16 rows by 128 columns, laid out so that each lane of a warp reads, 16 bytes at a
// time, just the codes of its own tensor-core fragments. Four strips, one under another, are what a
// warpgroup takes at once, and a panel is those 64 rows across the whole matrix:
//
//   matrix[panel][chunk of 128 columns][4 strips]
//   strip = low plane[vector][lane], high plane[lane], header[word][8 rows][2 (row, row + 8)]
//
// A lane owns 32 pairs of neighbouring weights, four in each 16-column step.
#pragma once
#include "formats.cuh"
#include "formats_grid.cuh"

constexpr int CHUNK = 128;
constexpr int STEPS = CHUNK / 16;
constexpr int PANEL_ROWS = 64;

inline int pair_row(int pair) { return lane() / 4 + pair % 2 * 8; }
inline int pair_column(int pair) { return pair / 2 * 8 + lane() % 4 * 2; }

// A lane's share of some bits of every code. A pair's two codes lie 16 bits apart in one word.
template <int BITS>
struct Plane {
  static constexpr int WORDS = 2 * BITS, BYTES = WORDS * 4 * 32;
  static constexpr int VECTOR = WORDS < 4 ? 2 : 4;
  u32 words[WORDS ? WORDS : 1];

  static constexpr int word_of(int pair) { return pair * BITS / 16; }
  // Odd pairs lie 4 bits above even ones, so that one shift serves both.
  static constexpr int bit_of(int pair) {
    if constexpr (BITS >= 8) return pair * BITS % 16;
    else {
      const int j = pair % (16 / BITS), in_byte = 8 / BITS;
      return j / in_byte * 8 + j % 2 * 4 + j % in_byte / 2 * BITS;
    }
  }
  static int offset(int word) { return (word / VECTOR * 32 + lane()) * VECTOR * 4; }

  void load(const u8* plane) {
#pragma unroll
    for (int w = 0; w < WORDS; w += VECTOR) {
      if constexpr (VECTOR == 4)
        store(words + w, *reinterpret_cast<const uint4*>(plane + offset(w)));
      else store(words + w, *reinterpret_cast<const uint2*>(plane + offset(w)));
    }
  }
  void save(u8* plane) const {
#pragma unroll
    for (int w = 0; w < WORDS; ++w) store(plane + offset(w) + w % VECTOR * 4, words[w]);
  }
  void set(int pair, u32 codes) {
    if constexpr (BITS > 0)
      words[word_of(pair)] |= (codes & ((1u << BITS) - 1) * 0x10001) << bit_of(pair);
  }
  // `onto`, with the pair's bits put in at bit `to` of each half.
  u32 insert(int pair, int to, u32 onto) const {
    if constexpr (BITS == 0) return onto;
    else {
      const int shift = bit_of(pair) - to;
      const u32 word = words[word_of(pair)];
      return and_or(shift >= 0 ? word >> shift : word << -shift, ((1u << BITS) - 1) * 0x10001 << to,
                    onto);
    }
  }
};

template <class Format>
struct Strip {
  using Low = Plane<Format::LOW>;
  using High = Plane<Format::HIGH>;
  static constexpr int BYTES = Low::BYTES + High::BYTES + Format::HEADER * 64;
  alignas(16) Low low;
  alignas(16) High high;
  u32 header[2][Format::HEADER ? Format::HEADER : 1];

  static int header_offset(int word) {
    return Low::BYTES + High::BYTES + word * 64 + lane() / 4 * 8;
  }

  void load(const u8* strip) {
    low.load(strip);
    high.load(strip + Low::BYTES);
#pragma unroll
    for (int w = 0; w < Format::HEADER; ++w) {
      const uint2 both = *reinterpret_cast<const uint2*>(strip + header_offset(w));
      header[0][w] = both.x, header[1][w] = both.y;
    }
  }

  // Puts a pair's codes, which lie 16 bits apart, into a strip that began as zeros.
  void set(int pair, u32 codes) {
    if constexpr (Format::CODING == Coding::SIGN_MAGNITUDE) {
      u32& signs = Format::HIGH ? high.words[High::word_of(pair)] : low.words[Low::word_of(pair)];
#pragma unroll
      for (int i = 0; i < 2; ++i, codes >>= 16) {
        low.words[Low::word_of(pair)] |= codes % SIGN_BIT
                                         << (index_shift(pair) + pair % 2 * 8 + i * 4);
        signs |= u32(bool(codes & SIGN_BIT)) << (pair % 2 * 16 + i * 8 + 7 - sign_shift(pair));
      }
    } else if constexpr (SIX_BITS) {
      const int j = pair % 8;
      if (j < 6) word_of_three(*this, pair, j / 2) |= codes << j % 2 * 10;
      else {
        word_of_three(*this, pair, j % 2) |= (codes >> j % 2 * 2 & 0xf000f) << 6;
        word_of_three(*this, pair, 2) |= j % 2 ? (codes & 0x30003) << 6 : (codes & 0x300030) << 4;
      }
    } else {
      low.set(pair, codes);
      high.set(pair, codes >> Format::LOW);
    }
  }

  // Sign-magnitude codes have their own order in the planes, and are decoded two pairs at a time.
  // Shifted right, the low plane has their four indices as nibbles, ready for a byte permute.
  // Shifted left, the high plane (or else those nibbles' spare bits) has a sign atop each byte.
  static constexpr int index_shift(int pair) {
    return pair / 2 % 2 * 16 + (Format::LOW == 2 ? pair / 4 % 2 * 2 : 0);
  }
  static constexpr int sign_shift(int pair) {
    return Format::HIGH ? pair / 2 % 8 : pair / 2 % 2 * 4;
  }
  half2 signed_magnitudes(int pair) const {
    using Table = typename Format::Magnitudes;
    const u32 word = low.words[Low::word_of(pair)], shift = index_shift(pair);
    const u32 signs = Format::HIGH ? high.words[High::word_of(pair)] : word;
    const u32 mask = Format::LOW == 2 ? 0x33333333 : 0x77777777;
    const u32 indices = and_or(word >> shift % 16, mask, 0) >> shift / 16 * 16;  // one mask for 8
    const u32 high_bytes =
        and_or(signs << sign_shift(pair), 0x80808080, Table::template look_up<1>(indices));
    return __byte_perm(Table::template look_up<0>(indices), high_bytes, pair % 2 ? 0x7362 : 0x5140);
  }

  // Codes of six bits are kept whole where they can be, which saves joining them. Eight pairs share
  // two words of the low plane and one of the high. Each 16 bits have a code at either end, and
  // between them four bits of the last two pairs'.
  static constexpr bool SIX_BITS = Format::LOW == 4 && Format::HIGH == 2;
  static auto& word_of_three(auto& strip, int pair, int i) {
    return i < 2 ? strip.low.words[pair / 8 * 2 + i] : strip.high.words[pair / 8];
  }
  // `onto`, with the pair's codes put in at bit 0 of each half, or for an odd pair at bit 4.
  u32 insert(int pair, u32 onto) const {
    if constexpr (SIX_BITS) {
      auto word = [&](int i) { return word_of_three(*this, pair, i); };
      const int j = pair % 8;
      if (j < 6) return and_or(word(j / 2) >> j % 2 * 6, 0x3f003f << j % 2 * 4, onto);
      onto = and_or(word(2) >> (j % 2 ? 2 : 4), 0x300030, onto);
      return j % 2 ? and_or(word(1), 0x3c003c0, onto) : and_or(word(0) >> 6, 0xf000f, onto);
    } else {
      const int at = pair % 2 * 4;
      return high.insert(pair, at + Format::LOW, low.insert(pair, at, onto));
    }
  }

  // The values of a pair's codes, in fp16.
  half2 codes(int pair) const {
    const u32 word = low.words[Low::word_of(pair)];
    if constexpr (Format::LOW == 16) return word;
    else if constexpr (Format::LOW == 8)
      return two_bytes(word, pair % 2, pair % 2 + 2, Format::ZERO);
    else if constexpr (Format::CODING == Coding::SIGN_MAGNITUDE) return signed_magnitudes(pair);
    else if constexpr (Format::CODING == Coding::IQ4) {
      const u32 both =
          __byte_perm(iq4_values(word, 0), iq4_values(word, 1), pair & 2 ? 0x7362 : 0x5140);
      return two_bytes(both, pair % 2 * 2, pair % 2 * 2 + 1, 128);
    } else {
      // An fp16's bit 0 is worth 1 from 1024 up, and its bit 4 from 64 up.
      const int at = pair % 2 * 4;
      const half2 base = FP16_1024 - at * 0x04000400;
      return hsub(insert(pair, base), base + (Format::ZERO << at) * 0x10001);
    }
  }
  half2 weights(int pair) const {
    return Format::weights(codes(pair), header[pair % 2], pair / 2 * 8);
  }

  // The 16 x 16 left operand of one tensor-core step.
  uint4 fragment(int step) const {
    return {weights(4 * step), weights(4 * step + 1), weights(4 * step + 2), weights(4 * step + 3)};
  }
};

// Where the strip that holds (row, chunk) begins.
template <class Format>
u64 strip_offset(int row, int chunk, int chunks) {
  return ((u64(row / PANEL_ROWS) * chunks + chunk) * 4 + row % PANEL_ROWS / 16) *
         Strip<Format>::BYTES;
}
