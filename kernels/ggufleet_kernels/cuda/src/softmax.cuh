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

// The highest of a lane's scores in row r, scaled as an exponent of 2.
inline float lane_peak(const Scores& scores, int r) {
  float highest[] = {scores[2 * r], scores[2 * r + 1]};
#pragma unroll
  for (int i = 4; i < KEYS / 2; ++i)
    if (row_of(i) == r) highest[i % 2] = max(highest[i % 2], scores[i]);
  return max(highest[0], highest[1]) * (SCALE * LOG2_E);
}

// The denominator of a softmax over some keys: `sum` of 2^(score - peak). The peak stays put until
// a score passes it by SLACK, so that most tiles need no rescaling. Weights still fit in fp16.
struct Softmax {
  static constexpr float SLACK = 8;
  float peak = -INFINITY, sum = 0;

  // With every key masked, 0 stands in for the peak, as inf - inf is NaN.
  float base() const { return peak == -INFINITY ? 0 : peak; }
  // What sums made under another peak must be multiplied by.
  float rescaling(float other) const { return fast_exp2(other - base()); }
  bool is_passed_by(float score) const { return score > peak + SLACK; }
  // Makes room for `score`, and returns the rescaling from the old peak.
  float raise(float score) {
    const float old = peak;
    peak = is_passed_by(score) ? score : peak;
    sum *= rescaling(old);
    return rescaling(old);
  }
  float exponent(float score) const { return fmaf(score, SCALE * LOG2_E, -base()); }
  // Turns row r of a tile's scores into its weights. Each lane sums only its own columns.
  void weigh(Scores& scores, int r) {
    float sums[] = {-0.f, -0.f};  // which, unlike 0, the compiler need not add
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i)
      if (row_of(i) == r) sums[i % 2] += scores[i] = fast_exp2(exponent(scores[i]));
    sum += sums[0] + sums[1];
  }
  // With the sums of the four lanes that share a row.
  Softmax across_lanes() const { return {peak, warp_reduce<4>(sum, Add())}; }
  // Takes in a later segment, and returns the weights of this one's values and of that one's.
  float2 fold(Softmax later) {
    const float2 weights = {raise(later.peak), rescaling(later.peak)};
    sum = fmaf(later.sum, weights.y, sum);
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
    for (int r = 0; r < LANE_ROWS; ++r) {
      scale(r, softmax[r].raise(warp_reduce<4>(lane_peak(scores, r), Max())));
      softmax[r].weigh(scores, r);
    }
    to_weights<LANE_ROWS>(scores, weights);
  }

  // Takes in a later segment, as Softmax::blend would.
  void fold(const Softmax (&later)[LANE_ROWS], const float (&later_values)[COLUMNS / 2]) {
    float2 weights[LANE_ROWS];
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) weights[r] = softmax[r].fold(later[r].across_lanes());
    blend(later_values, weights,
          __any_sync(ALL_LANES, weights[0].x != 1 || weights[LANE_ROWS - 1].x != 1));
  }
  // The values' part of that. Unless a peak was `raised`, the earlier ones have a weight of 1.
  void blend(const float (&later_values)[COLUMNS / 2], const float2 (&weights)[LANE_ROWS],
             bool raised) {
    if (raised)
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) scale(r, weights[r].x);
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i)
      if (row_of(i) < LANE_ROWS) values[i] = fmaf(later_values[i], weights[row_of(i)].y, values[i]);
  }

  // Row r of the result, once every segment has been folded in.
  void normalize(int r, half2 (&pairs)[COLUMNS / 8]) const {
    const float inverse = 1 / softmax[r].sum;
#pragma unroll
    for (int i = 2 * r; i < COLUMNS / 2; i += 4)
      pairs[i / 4] = to_half2(values[i] * inverse, values[i + 1] * inverse);
  }
};
