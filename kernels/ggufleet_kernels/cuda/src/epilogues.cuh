// What happens to a matmul's result on its way out. A warp takes one row of the step
// at a time, and each lane four neighbouring outputs from `column` on. An epilogue has four parts,
// so that its loads are under way long before they are needed:
//
//   describe(step, row)        what holds for a whole row; runs before the matmul
//   per_column(column)         loads that are the same for every row
//   per_row(info, row, column) the other loads
//   finish(...)                arithmetic and stores
//
// Defines: EPSILON (if the input is a residual stream to be normalized) or UNNORMED (if it is one
// that is read as it is), ONLY_SAMPLED (if gather.cu has dropped the other rows), SCALE, and
// one EPILOGUE_*
#pragma once
#include "activations.cuh"
#include "gating.cuh"
#include "step.cuh"

struct RowInfo {
  float factor;
  int position, slot;
};

// The defaults.
struct Plain {
  const RowStats* input_stats;

  static constexpr bool GATED = false;
  static constexpr bool BACKWARDS = false;  // whether schedule.cuh takes the last tile first
#ifdef ONLY_SAMPLED
  static int rows(const Step* step) { return step->samples; }
#else
  static int rows(const Step* step) { return step->rows; }
#endif
  RowInfo describe(const Step*, int row) const {
#ifdef EPSILON
    return {input_stats[row].norm_factor(EPSILON) * SCALE};
#elif defined(UNNORMED)
    return {SCALE / load_fresh<float>(&input_stats[row].scale)};
#else
    return {SCALE};
#endif
  }
  float4 per_column(int) const { return {}; }
  float4 per_row(RowInfo, int, int) const { return {}; }
};

#if defined(EPILOGUE_QKV)  // norm + Q/K/V + bias + head norms + RoPE + KV write, and the gate
#include "heads.cuh"
struct Epilogue : Plain {
  const float* bias;
  float* unnormed;  // for norm_heads.cu, unless a warp holds WHOLE_HEADS
  Heads heads;

  // Keys and values are the slowest to store, and nothing hides the last tile's stores.
  static constexpr bool BACKWARDS = true;
  static constexpr bool WHOLE_HEADS = 128 % HEAD_SIZE == 0;
  static bool normed(int column) { return NORMED_PARTS && column < NORMED_COLUMNS; }
  struct Constants {
    float4 bias, gains;
  };

  RowInfo describe(const Step* step, int row) const {
    return {Plain::describe(step, row).factor, step->position(row), step->slot(CACHE_GROUP, row)};
  }
  Constants per_column(int column) const {
    return {bias ? load_constant<float4>(bias + column) : float4{},
            WHOLE_HEADS && normed(column) ? load_constant<float4>(heads.gains + column) : float4{}};
  }
  float4 per_row(RowInfo info, int, int column) const {
    return WHOLE_HEADS || !normed(column) ? heads.rotation(info.position, column) : float4{};
  }
  void finish(RowInfo info, int row, int column, float4 sums, Constants constants,
              float4 rotation) const {
    float4 v = sums * info.factor + constants.bias;
    if (normed(column)) {
      if (!WHOLE_HEADS) return store(unnormed + u64(row) * NORMED_COLUMNS + column, v);
      const float squares = warp_reduce<HEAD_SIZE / 4>(sum(v * v), Add());
      v = v * Heads::norm_factor(squares, column) * constants.gains;
    }
    heads.write(row, info.slot, column, v, rotation);
  }
};

#elif defined(EPILOGUE_RESIDUAL)  // projection + residual, and the first half of the next norm
struct Epilogue : Plain {
  Residual residual;
  const float* bias;  // if BIASED

  // No block sees a whole new row, so the old row's rms is the guess at the new one's.
  RowInfo describe(const Step*, int row) const {
    return {scale_for(input_stats[row].mean_square())};
  }
  float4 per_column(int column) const { return residual.gains(column); }
  float4 per_row(RowInfo, int row, int column) const {
    const float4 x = residual.read(row, column);
    return BIASED ? x + load_constant<float4>(bias + column) : x;
  }
  void finish(RowInfo info, int row, int column, float4 sums, float4 gains, float4 x) const {
    residual.write(row, column, (x + sums * SCALE) * OUTPUT_SCALE, gains, info.factor);
  }
};

#elif defined(EPILOGUE_GATED)  // norm + gate/up + ACTIVATION
struct Epilogue : Plain {
  half* out;  // divided by HEADROOM: some models' values here would overflow fp16

  static constexpr bool GATED = true;
  // Lanes 0 to 15 hold 64 gates and the rest their ups. They swap, and each finishes two.
  void finish(RowInfo info, int row, u32 column, float4 sums, float4, float4) const {
    const float4 v = sums * info.factor;
    const bool has_up = lane() >= 16;
    const float2 got = {__shfl_xor_sync(ALL_LANES, has_up ? v.x : v.z, 16),
                        __shfl_xor_sync(ALL_LANES, has_up ? v.y : v.w, 16)};
    const float2 gate = has_up ? got : float2{v.x, v.y}, up = has_up ? float2{v.z, v.w} : got;
    store(out + tiled(row, column / 128 * 64 + column % 64 + 2 * has_up),
          to_half2(ACTIVATION(gate.x, up.x, 1 / HEADROOM), ACTIVATION(gate.y, up.y, 1 / HEADROOM)));
  }
};

#elif defined(EPILOGUE_EMBEDDING_GATE)  // gelu, times this layer's SIZE of a row's embeddings
struct Epilogue : Plain {
  const float* embeddings;  // this layer's in the first row; rows are ROW_SIZE apart
  half* out;

  float4 per_row(RowInfo, int row, int column) const {
    return column < SIZE ? load_fresh<float4>(embeddings + u64(row) * ROW_SIZE + column) : float4{};
  }
  void finish(RowInfo info, int row, int column, float4 sums, float4, float4 up) const {
    const float4 gate = sums * info.factor;
    constexpr float DOWN = 1 / HEADROOM;
    store(out + tiled(row, column), to_half4({gelu(gate.x, up.x, DOWN), gelu(gate.y, up.y, DOWN),
                                              gelu(gate.z, up.z, DOWN), gelu(gate.w, up.w, DOWN)}));
  }
};

#elif defined(EPILOGUE_FLOATS)  // floats plus a bias, for a kernel that needs whole heads or rows
struct Epilogue : Plain {
  const float* bias;
  float* out;

  float4 per_column(int column) const {
    return bias ? load_constant<float4>(bias + column) : float4{};
  }
  void finish(RowInfo info, int row, int column, float4 sums, float4 bias, float4) const {
    store(out + u64(row) * TILES * 128 + column, sums * info.factor + bias);
  }
};

#elif defined(EPILOGUE_FP16)  // plain rows of fp16
struct Epilogue : Plain {
  half* out;

  void finish(RowInfo info, int row, int column, float4 sums, float4, float4) const {
    store(out + u64(row) * TILES * 128 + column, to_half4(sums * info.factor));
  }
};

#elif defined(EPILOGUE_LOGITS)  // norm + logits, with -inf for padding
struct Epilogue : Plain {
  const float* usable;
  float* out;

  float4 per_column(int column) const { return load_constant<float4>(usable + column); }
  void finish(RowInfo info, int row, int column, float4 sums, float4 usable, float4) const {
    auto logit = [&](float value, float keep) {
      value *= info.factor;
#ifdef SOFTCAP
      if (fabsf(value) < INFINITY) value = SOFTCAP * tanhf(value * (1 / SOFTCAP));
#endif
      return keep ? value : -INFINITY;
    };
    store(out + u64(row) * TILES * 128 + column,
          float4{logit(sums.x, usable.x), logit(sums.y, usable.y), logit(sums.z, usable.z),
                 logit(sums.w, usable.w)});
  }
};

#else
#include "packed_epilogues.cuh"
#endif
