// The sigmoid, and the activations of ggufleet_kernels.weights.Activation.
#pragma once
#include "common.cuh"

inline float sigmoid(float x) { return fast_inverse(1 + fast_exp2(-LOG2_E * x)); }
inline float silu(float x) { return x * sigmoid(x); }
inline float4 silu(float4 x) { return {silu(x.x), silu(x.y), silu(x.z), silu(x.w)}; }

// Each of these joins a gate and its up, and multiplies by `scale`.
inline float silu(float gate, float up, float scale) { return silu(gate) * (up * scale); }
inline float gelu(float gate, float up, float scale) {
  return gate * sigmoid(1.59576912f * (gate + 0.044715f * gate * gate * gate)) * (up * scale);
}
inline float clamped_swiglu(float gate, float up, float scale) {
  // Comparisons let a NaN through, where min and max would hide it.
  gate = gate > 7 ? 7 : gate, up = up > 7 ? 7 : up < -7 ? -7 : up;
  return gate * sigmoid(1.702f * gate) * ((up + 1) * scale);
}
