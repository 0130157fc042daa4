// The GPU's side of ggufleet_kernels/mailbox.py, which lies in the host's memory.
//
// Defines: ROW_MULTIPLE
#pragma once
#include "common.cuh"

struct Signals {
  alignas(128) u32 asked;
  alignas(128) u32 answered;
  alignas(128) u32 abandoned;
};

constexpr int host_row(int floats) { return round_up(floats, ROW_MULTIPLE); }
