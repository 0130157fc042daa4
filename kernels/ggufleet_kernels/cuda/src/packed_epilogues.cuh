// The epilogues of pooling models. epilogues.cuh includes this, and says what their parts are.
#pragma once
#include "packed.cuh"

#if defined(EPILOGUE_PACKED_QKV)  // Q/K/V + bias + head norms + RoPE, as plain rows of fp16
// Defines: HEAD_SIZE, V_BEGIN (V's first column), ROTATED, and HEAD_EPSILON if heads have norms
struct Epilogue : Plain {
  const float *bias, *gains;  // by column
  const float* rope;          // [position][pair][cosine, sine]
  half* out;

  struct Constants {
    float4 bias, gains;
  };

  RowInfo describe(const Step* step, int row) const {
    return {SCALE, ROTATED ? reinterpret_cast<const PackedStep*>(step)->position(row) : 0};
  }
  Constants per_column(int column) const {
    return {bias ? load_constant<float4>(bias + column) : float4{},
            gains && column < V_BEGIN ? load_constant<float4>(gains + column) : float4{}};
  }
  float4 per_row(RowInfo info, int, int column) const {
    if (!ROTATED || column >= V_BEGIN) return {1, 0, 1, 0};
    return load_constant<float4>(rope + u64(info.position) * HEAD_SIZE + column % HEAD_SIZE);
  }
  void finish(RowInfo, int row, int column, float4 sums, Constants constants, float4 r) const {
    float4 v = sums + constants.bias;
#ifdef HEAD_EPSILON
    if (column < V_BEGIN) {
      const float squares = warp_reduce<HEAD_SIZE / 4>(sum(v * v), Add());
      v = v * rsqrtf(squares / HEAD_SIZE + HEAD_EPSILON) * constants.gains;
    }
#endif
    if (ROTATED)
      v = {v.x * r.x - v.y * r.y, v.x * r.y + v.y * r.x, v.z * r.z - v.w * r.w,
           v.z * r.w + v.w * r.z};
    store(out + u64(row) * TILES * 128 + column, to_half4(v));
  }
};

#elif defined(EPILOGUE_EXACT_GELU)  // bias + GELU
// x times the normal distribution function, whose tail is Abramowitz and Stegun's 7.1.26. That errs
// by under 1e-7, in half the instructions of erff.
inline float exact_gelu(float x) {
  const float size = fabsf(x), t = fast_inverse(fmaf(size, 0.23164189f, 1));
  float series = fmaf(0.5307027145f, t, -0.7265760135f);
  series = fmaf(fmaf(fmaf(series, t, 0.7107068705f), t, -0.142248368f), t, 0.127414796f);
  return fmaf(-size, series * t * fast_exp2(x * x * (-LOG2_E / 2)), max(x, 0.f));
}

struct Epilogue : Plain {
  const float* bias;
  half* out;  // divided by HEADROOM

  float4 per_column(int column) const { return load_constant<float4>(bias + column); }
  void finish(RowInfo, int row, int column, float4 sums, float4 bias, float4) const {
    const float4 v = sums + bias;
    const float4 hidden = {exact_gelu(v.x), exact_gelu(v.y), exact_gelu(v.z), exact_gelu(v.w)};
    store(out + tiled(row, column), to_half4(hidden * (1 / HEADROOM)));
  }
};
#endif
