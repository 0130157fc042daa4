// Attention's softmax, a tile of keys at a time, in an order that no batch can change.
//
// Keys are cut into segments at fixed positions. Each segment gets an online softmax of its own,
// and the results are folded together in order. A masked key, tile or segment changes no bit. So
// one block may take all of a row's segments, or many blocks one each.
//
// Defines: SCALE, WINDOW (0 for none)
#pragma once
#include "common.cuh"

constexpr int KEYS = 64;  // in a tile

// Scores and values are in the tensor cores' layout. Of 16 rows, a lane has a part of the two
// numbered lane / 4 + 8 * r: element i is in row r = i / 2 % 2, column i / 4 * 8 + lane % 4 * 2 + i
// % 2.
using Scores = float[KEYS / 2];
using Weights = uint4[KEYS / 16];  // the same as fp16, as a left operand
constexpr int row_of(int i) { return i / 2 % 2; }
inline int column_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

// The highest score in row r, scaled as an exponent of 2.
inline float row_peak(const Scores& scores, int r) {
  float highest = max(scores[2 * r], scores[2 * r + 1]);
#pragma unroll
  for (int i = 2 * r + 4; i < KEYS / 2; i += 4)
    highest = max(highest, max(scores[i], scores[i + 1]));
  return warp_reduce<4>(highest, Max()) * (SCALE * LOG2_E);
}

// The denominator of a softmax over some keys: `sum` of 2^(score - peak).
struct Softmax {
  float peak = -INFINITY, sum = 0;

  // With every key masked, 0 stands in for the peak, as inf - inf is NaN.
  float base() const { return peak == -INFINITY ? 0 : peak; }
  // Raises the peak, and returns what sums made under the old one must be multiplied by.
  float raise(float to) {
    const float old = peak;
    peak = max(peak, to);
    return fast_exp2(old - base());
  }
  // Turns row r of a tile's scores into its weights, and returns what `raise` does. Each lane sums
  // only its own columns.
  float weigh(Scores& scores, int r, float peak_of_row) {
    const float rescale = raise(peak_of_row);
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i)
      if (row_of(i) == r)
        sums[i % 2] += scores[i] = fast_exp2(fmaf(scores[i], SCALE * LOG2_E, -base()));
    sum = fmaf(sum, rescale, sums[0] + sums[1]);
    return rescale;
  }
  // Takes in a later segment, and returns the weights of this one's values and of that one's.
  float2 fold(Softmax later) {
    const float2 weights = {raise(later.peak), fast_exp2(later.peak - base())};
    sum = blend(sum, later.sum, weights);
    return weights;
  }
  static float blend(float earlier, float later, float2 weights) {
    return fmaf(later, weights.y, earlier * weights.x);
  }
};

inline void mask(Scores& scores, int first_key, const int (&positions)[2]) {
#pragma unroll
  for (int i = 0; i < KEYS / 2; ++i) {
    const int age = positions[row_of(i)] - first_key - column_of(i);
    if (age < 0 || WINDOW && age >= WINDOW) scores[i] = -INFINITY;
  }
}

template <int LANE_ROWS>
void to_weights(const Scores& scores, Weights& weights) {
  auto pair = [&](int i) { return row_of(i) < LANE_ROWS ? to_half2(scores[i], scores[i + 1]) : 0; };
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step)
    weights[step] = {pair(8 * step), pair(8 * step + 2), pair(8 * step + 4), pair(8 * step + 6)};
}

// The weighted values of 8 * LANE_ROWS rows, COLUMNS wide.
template <int LANE_ROWS, int COLUMNS>
struct WeightedValues {
  Softmax softmax[LANE_ROWS];
  float values[COLUMNS / 2] = {};

  void scale(int r, float factor) {
#pragma unroll
    for (int i = 2 * r; i < COLUMNS / 2; i += 4) values[i] *= factor, values[i + 1] *= factor;
  }
  // Turns a tile's scores into its weights, and rescales the values to match.
  void weigh(Scores& scores, Weights& weights) {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) scale(r, softmax[r].weigh(scores, r, row_peak(scores, r)));
    to_weights<LANE_ROWS>(scores, weights);
  }

  void fold(const WeightedValues& later) {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const float2 weights =
          softmax[r].fold({later.softmax[r].peak, warp_reduce<4>(later.softmax[r].sum, Add())});
#pragma unroll
      for (int i = 0; i < COLUMNS / 2; ++i)
        if (row_of(i) == r) values[i] = Softmax::blend(values[i], later.values[i], weights);
    }
  }

  // Row r of the result, once every segment has been folded in.
  void normalize(int r, half2 (&pairs)[COLUMNS / 8]) const {
    const float inverse = 1 / softmax[r].sum;
#pragma unroll
    for (int i = 2 * r; i < COLUMNS / 2; i += 4)
      pairs[i / 4] = to_half2(values[i] * inverse, values[i + 1] * inverse);
  }
};
