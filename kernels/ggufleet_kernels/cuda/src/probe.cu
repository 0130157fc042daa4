// One tensor-core matmul, for `ggufleet doctor`: every result is 16 * 2 * 3.
#include "mma.cuh"

extern "C" __global__ void probe(float4* out) {
  const half2 two = to_half2(2, 2), three = to_half2(3, 3);
  float4 sums = {};
  mma(&sums.x, {two, two, two, two}, three, three);
  out[lane()] = sums;
}
