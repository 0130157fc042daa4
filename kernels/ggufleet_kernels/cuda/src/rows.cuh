// For kernels in which a block of 32 warps makes one whole row of the residual stream.
#pragma once
#include "activations.cuh"

constexpr int THREADS = 1024, ROUNDS = ceil_div(WIDTH_TILES * 128, THREADS * 4);

// A thread's share of a row: four columns in each round, zeros past the end.
struct Row {
  float4 values[ROUNDS] = {};

  Row() = default;
  explicit Row(const float* rows, int row = blockIdx.x) {
    each([&](float4& value, int column) {
      value = load_fresh<float4>(rows + u64(row) * WIDTH_TILES * 128 + column);
    });
  }

  // Calls f(value, column) for each. Whole warps take part or stay out.
  template <class F>
  void each(F f) {
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i)
      if (const int column = (i * THREADS + threadIdx.x) * 4; column < WIDTH_TILES * 128)
        f(values[i], column);
  }
  float mean_square() {
    float squares = 0;
    each([&](float4 v, int) { squares += sum(v * v); });
    return block_reduce(squares, Add()) / WIDTH;
  }
  void add(const Row& other) {
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) values[i] = values[i] + other.values[i];
  }
  void normalize(const float* gain, float epsilon, float scale = 1) {
    const float factor = rsqrtf(mean_square() + epsilon) * scale;
    each([&](float4& v, int column) { v = v * factor * load_constant<float4>(gain + column); });
  }
  void add_to(const Residual& residual, float scale) {
    each([&](float4& v, int column) { v = (residual.read(blockIdx.x, column) + v) * scale; });
    write(residual);
  }
  void write(const Residual& residual) {
    const float scale = scale_for(mean_square());
    each([&](float4 v, int column) {
      residual.write(blockIdx.x, column, v, residual.gains(column), scale);
    });
  }
};
