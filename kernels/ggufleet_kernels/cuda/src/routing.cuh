// What route.cu leaves for experts.cu: a step's rows, grouped by expert into buckets.
//
// A row has ROUTES, one to each expert that it chose, from the highest logit down, and then any
// shared one, which has the number EXPERTS. A row's place in a bucket varies from run to run, and
// changes none of its bits.
//
// Defines: EXPERTS, USED, ROUTES, TOKENS (rows in a bucket), BUCKETS (the most that there can be)
#pragma once
#include "common.cuh"

struct alignas(16) Member {
  int index;  // row * ROUTES + route
  int expert;
  float norm_factor;  // see RowStats
  float weight;
};

struct Bucket {
  int expert, count;  // a count of 0 ends the list
  Member members[TOKENS];
};
