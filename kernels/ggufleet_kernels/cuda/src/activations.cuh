// How activations lie on the device, and how RMS norm gets by without a pass of its own.
//
// Defines: CAPACITY (rows in every buffer), WIDTH, HEADROOM
#pragma once
#include "common.cuh"

// A matmul's input is fp16, stored just as the tensor cores want them in shared memory, so that
// a tile is one contiguous copy: [128 columns][8 rows][64 columns][row][column], with the 16-byte
// pieces of each row swizzled against bank conflicts.
inline u32 tiled(u32 row, u32 column) {
  const u32 within =
      row / 8 * 1024 + (column & 64) * 8 + row % 8 * 64 + (column % 64 ^ row % 8 * 8);
  return column / 128 * CAPACITY * 128 + within;
}

// W (x * gain / rms) = (W (x * gain)) / rms. So the kernel that writes the residual stream x also
// writes x * gain as fp16, and a sum of squares for each 128 columns; the kernel that reads them
// divides its results by the rms. To keep x * gain within fp16's range it is scaled by a guess at
// 1 / rms, with HEADROOM to spare, and the reader undoes that too.
constexpr int WIDTH_TILES = ceil_div(WIDTH, 128);

struct alignas(16) RowStats {
  float squares[round_up(WIDTH_TILES, 4)];
  float scale;

  float mean_square() const {
    float total = 0;
#pragma unroll
    for (int i = 0; i < WIDTH_TILES; i += 4) total += sum(load_fresh<float4>(squares + i));
    return total / WIDTH;
  }
  // What a matmul of the stored fp16 must be multiplied by.
  float norm_factor(float epsilon) const {
    return rsqrtf(mean_square() + epsilon) / load_fresh<float>(&scale);
  }
};

inline float scale_for(float mean_square) { return rsqrtf(mean_square + 1e-6f) / HEADROOM; }

struct Residual {
  float* x;
  half* gained;
  RowStats* stats;
  const float* gain;

  float4 read(int row, int column) const {
    return load_fresh<float4>(x + u64(row) * WIDTH_TILES * 128 + column);
  }
  float4 gains(int column) const { return load_constant<float4>(gain + column); }

  // A whole warp writes 128 columns, four a lane.
  void write(int row, int column, float4 value, float4 gains, float scale) const {
    store(x + u64(row) * WIDTH_TILES * 128 + column, value);
    store(gained + tiled(row, column), to_half4(value * scale * gains));
    const float squares = warp_reduce(sum(value * value), Add());
    if (lane() == 0) stats[row].squares[column / 128] = squares;
    if (column == 0) stats[row].scale = scale;
  }
};
