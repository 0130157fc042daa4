// What route.cu leaves for experts.cu: a step's rows, grouped by expert into batches.
//
// A row has SLOTS experts: those that it chose, from the highest logit down, and then any shared
// one, which has the number EXPERTS. A row's place in a batch varies from run to run, and changes
// none of its bits.
//
// Defines: EXPERTS, USED, SLOTS, TOKENS (rows in a batch), BATCHES (the most that there can be)
#pragma once
#include "common.cuh"

struct alignas(16) Member {
  int index;  // row * SLOTS + slot
  int expert;
  float norm_factor;  // see RowStats
  float weight;
};

struct Batch {
  int expert, count;  // a count of 0 ends the list
  Member members[TOKENS];
};
