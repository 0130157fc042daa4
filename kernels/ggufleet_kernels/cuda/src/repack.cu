// Rewrites rows of a GGUF matrix as strips, a warp to a strip. It runs once for each matrix, behind
// a copy from the host that is many times slower, so it reads single bytes and stays simple.
//
// Defines: FORMAT, STRIP_BYTES, and for the types in formats_grid.cuh, GRID
#include "strip.cuh"

static_assert(Strip<FORMAT>::BYTES == STRIP_BYTES, "layout.py and formats.cuh disagree");

__device__ const u8 ZERO_BLOCK[FORMAT::BYTES] = {};

#ifdef GRID
__device__ const char GRID_DIGITS[] = GRID;
inline u32 code_of(const u8* block, int i) { return FORMAT::code(block, i, Grid{GRID_DIGITS}); }
#else
inline u32 code_of(const u8* block, int i) { return FORMAT::code(block, i); }
#endif

// The launch grid is (chunks, panels).
extern "C" __global__ void __launch_bounds__(128)
    repack(u8* matrix, const u8* file, u64 rows, u64 columns) {
  const int top = blockIdx.y * PANEL_ROWS + warp() * 16, k = blockIdx.x * CHUNK;
  auto row_of = [&](int pair) {
    const u64 row = top + pair_row(pair);
    return FileRow<FORMAT>{file + row * (columns / FORMAT::BLOCK * FORMAT::BYTES),
                           row < rows ? int(columns) : 0, ZERO_BLOCK};
  };

  Strip<FORMAT> strip = {};
#pragma unroll
  for (int pair = 0; pair < 32; ++pair) {
    auto code = [&](int column) {
      return code_of(row_of(pair).block(column), column % FORMAT::BLOCK);
    };
    strip.set(pair, code(k + pair_column(pair)) | code(k + pair_column(pair) + 1) << 16);
  }

  u8* out = matrix + strip_offset<FORMAT>(top, blockIdx.x, gridDim.x);
  strip.low.save(out);
  strip.high.save(out + strip.low.BYTES);
  if (const int word = lane() % 4; word < FORMAT::HEADER)
    store(out + strip.header_offset(word),
          uint2{FORMAT::header(row_of(0), k, word), FORMAT::header(row_of(1), k, word)});
}
