// Head norm + RoPE + KV write, a warp to a head, for heads that straddle the blocks of matmul.cu.
// Its QKV epilogue normalizes all others itself. Memory bounds this, or with few rows latency.
//
// Defines: those of heads.cuh
#include "heads.cuh"

constexpr int WARPS = 4, ROUNDS = ceil_div(HEAD_SIZE, 128);
constexpr int NORMED_HEADS = HEADS + WRITES_KV * (NORMED_PARTS - 1) * KV_HEADS;

// The grid is (rows, NORMED_HEADS / WARPS).
extern "C" __global__ void __launch_bounds__(WARPS * 32)
    norm_heads(const Step* step, const float* unnormed, Heads heads) {
  let_next_kernel_start();
  const int row = blockIdx.x, head = blockIdx.y * WARPS + warp();
  if (row >= step->rows || head >= NORMED_HEADS) return wait_for_previous_kernel();
  const int begin = head < HEADS ? head * HEAD_SIZE
                                 : (head < HEADS + KV_HEADS ? K_BEGIN : V_BEGIN) +
                                       (head - HEADS) % KV_HEADS * HEAD_SIZE;
  auto each = [&](auto f) {
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i)
      if (const int at = i * 128 + lane() * 4; at < HEAD_SIZE) f(i, begin + at);
  };

  const int slot = step->slot(CACHE_GROUP, row), position = step->position(row);
  float4 gains[ROUNDS], rotations[ROUNDS], values[ROUNDS];
  each([&](int i, int column) {
    gains[i] = load_constant<float4>(heads.gains + column);
    rotations[i] = heads.rotation(position, column);
  });
  wait_for_previous_kernel();

  float squares = 0;
  each([&](int i, int column) {
    values[i] = load_fresh<float4>(unnormed + u64(row) * NORMED_COLUMNS + column);
  });
  each([&](int i, int) { squares += sum(values[i] * values[i]); });
  const float factor = Heads::norm_factor(warp_reduce(squares, Add()), begin);
  each([&](int i, int column) {
    heads.write(row, slot, column, values[i] * factor * gains[i], rotations[i]);
  });
}
