// The hidden states that an MTP block reads: see DraftOps in drafter.py.
//
// Defines: EPSILON (of the stream's norm), RING, and those of activations.cuh
#pragma once
#include "rows.cuh"
#include "step.cuh"

// A residual stream, in the form that a matmul reads.
struct Stream {
  const half* gained;
  const RowStats* stats;

  Row normed(int row) const {
    const float factor = stats[row].norm_factor(EPSILON);
    Row result;
    result.each([&](float4& value, int column) {
      value = to_float4(load_fresh<uint2>(gained + tiled(row, column))) * factor;
    });
    return result;
  }
};

// One sequence's latest hidden states, each at `position % RING`.
using Lane = half[RING][WIDTH_TILES * 128];
