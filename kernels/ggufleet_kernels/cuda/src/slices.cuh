// What summarize.cu tells select.cu about each slice of a row of logits.
//
// Defines: SLICE, ALTERNATIVES, and those of draw.cuh
#pragma once
#include "draw.cuh"

constexpr int SLICES = ceil_div(TOKENS, SLICE);

struct Slice {
  float raw_top, raw_sum;  // of the model's own logits, and of exp(logit - raw_top)
  Ranked top;              // of the adjusted ones
  float weight;            // the sum of Draw::weight against that
  int contender;
  Ranked alternatives[ALTERNATIVES];
};
