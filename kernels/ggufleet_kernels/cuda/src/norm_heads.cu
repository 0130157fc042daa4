// Head norm + RoPE + KV write, a warp to a head, for families that normalize each head of Q and K.
// A head may be wider than a block of matmul.cu, so this cannot be its epilogue. Memory bounds it.
//
// Defines: Q_EPSILON, K_EPSILON, and those of heads.cuh
#include "heads.cuh"

constexpr int WARPS = 4, ROUNDS = ceil_div(HEAD_SIZE, 128),
              ROW_SIZE = V_BEGIN + round_up(KV_SIZE, 128);

// The grid is (rows, heads of Q, K and V / WARPS).
extern "C" __global__ void __launch_bounds__(WARPS * 32)
    norm_heads(const Step* step, const float* qkv, const float* q_gain, const float* k_gain,
               Heads heads) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int row = blockIdx.x, head = blockIdx.y * WARPS + warp();
  if (row >= step->rows || head >= HEADS + 2 * KV_HEADS) return;
  const bool is_q = head < HEADS, is_v = head >= HEADS + KV_HEADS;
  const int begin =
      is_q ? head * HEAD_SIZE : (is_v ? V_BEGIN : K_BEGIN) + (head - HEADS) % KV_HEADS * HEAD_SIZE;

  float4 values[ROUNDS] = {};
  float squares = 0;
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    if (const int at = i * 128 + lane() * 4; at < HEAD_SIZE)
      values[i] = load_fresh<float4>(qkv + u64(row) * ROW_SIZE + begin + at);
    squares += sum(values[i] * values[i]);
  }
  const float factor =
      rsqrtf(warp_reduce(squares, Add()) / HEAD_SIZE + (is_q ? Q_EPSILON : K_EPSILON));
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i)
    if (const int at = i * 128 + lane() * 4; at < HEAD_SIZE) {
      if (!is_v)
        values[i] = values[i] * factor * load_constant<float4>((is_q ? q_gain : k_gain) + at);
      heads.write(row, step->slot(CACHE_GROUP, row), begin + at, values[i],
                  heads.rotation(step->position(row), begin + at));
    }
}
