// One step's inputs, as inputs.py packs them: this header, then the arrays that it points into.
// Sizes are read from here rather than passed, so that one graph serves every step up to its size.
#pragma once
#include "common.cuh"

constexpr int PAGE_TOKENS = 16, MAX_DRAFTS = 7;  // as in ggufleet.step

// ggufleet.sampling.SAMPLING
struct Sampling {
  u32 key_low, key_high;
  int position;
  float temperature;
  int top_k;
  float top_p, max_gap;
  float repetition_penalty, frequency_penalty, presence_penalty;
  int input_in_reply;
  int adjustment_offset, adjustment_count;
  int mask, forced;  // each plus 1, so that 0 is none
  int alternatives;

  bool penalized() const { return repetition_penalty || frequency_penalty || presence_penalty; }
  bool adjusted() const { return !forced && (penalized() || adjustment_count || mask); }
};

// ggufleet.sampling.ADJUSTMENT
struct Adjustment {
  int token;
  float bias;
  int count, seen;
};

// Some consecutive rows of one sequence, against a range of its keys.
struct AttentionTask {
  int row, rows;
  int position;  // of the first row
  int pages;     // where its page table would begin: see ggufleet.step.Step.table_offsets
  int key_begin, key_end;
  int first_part, parts;  // with split-KV: where its rows' tasks leave their results, and how many
};

// One sequence's rows, and then its ggufleet.step.STATE.
struct RecurrentRun {
  static constexpr int SNAPSHOTS = 3, NO_SLOT = -1;
  int row, start, end;  // the first row, its position, and the position after the last row
  int source, position, slot, settle;
  struct {
    int position, slot;
  } snapshots[SNAPSHOTS];
};

struct Step {
  int rows, sequences, samples, mask_words;
  int long_runs;       // RecurrentRuns that do not fit the ring, which come before the others
  int first_proposal;  // the host reads one half of the results while the next step fills the other
  int first_guess;     // 0, but for a pass of the drafter: see draft_passes.py
  int at[9];

  // One of these follows for each cache group of attention layers.
  struct Group {
    int slots_at, tasks_at, tasks;
  };
  const Group& groups(int i) const { return reinterpret_cast<const Group*>(this + 1)[i]; }

  template <class T = int>
  const T* array(int offset) const {
    return reinterpret_cast<const T*>(reinterpret_cast<const int*>(this) + offset);
  }
  int token(int row) const { return array(at[0])[row]; }
  int position(int row) const { return array(at[1])[row]; }
  int sampled_row(int sample) const { return array(at[2])[sample]; }
  Sampling sampling(int sample) const { return array<Sampling>(at[3])[sample]; }
  const int* pages() const { return array(at[4]); }
  const Adjustment* adjustments() const { return array<Adjustment>(at[5]); }
  const u32* mask(int i) const { return array<u32>(at[6]) + i * mask_words; }
  const RecurrentRun& run(int i) const { return array<RecurrentRun>(at[7])[i]; }
  int lane(int row) const { return array(at[8])[row]; }  // only with an MTP block

  // Where a row's keys and values go: page * PAGE_TOKENS + place in the page.
  int slot(int group, int row) const { return array(groups(group).slots_at)[row]; }
  int tasks(int group) const { return groups(group).tasks; }
  AttentionTask task(int group, int i) const {
    return array<AttentionTask>(groups(group).tasks_at)[i];
  }
};
