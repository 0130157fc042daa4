// RoPE and the KV write. Q, K and V come as one vector, each part padded to a multiple of 128.
//
// Defines: HEAD_SIZE, HEADS, KV_HEADS, KV_Q8, PAGE_STRIDE, CACHE_GROUP
#pragma once
#include "step.cuh"

constexpr int Q_SIZE = HEADS * HEAD_SIZE, KV_SIZE = KV_HEADS * HEAD_SIZE;
constexpr int K_BEGIN = round_up(Q_SIZE, 128), V_BEGIN = K_BEGIN + round_up(KV_SIZE, 128);

// Attention reads halves in blocks of 8 keys by 8 elements, which suits both ldmatrix and wgmma.
constexpr int BLOCK_BYTES = 128, EIGHT_KEYS_BYTES = HEAD_SIZE / 8 * BLOCK_BYTES;
inline u32 in_tile(u32 key, u32 element) {
  return key / 8 * EIGHT_KEYS_BYTES + element / 8 * BLOCK_BYTES + key % 8 * 16 + element % 8 * 2;
}

// A layer's page is [KV head][K, V] of these, and its pages are PAGE_STRIDE bytes apart.
#if KV_Q8
struct Page {
  u8 codes[PAGE_TOKENS][HEAD_SIZE];  // plus 128
  half scales[PAGE_TOKENS][HEAD_SIZE / 32];

  // Each eight lanes hold the 32 elements that share a scale.
  void write(u32 token, u32 at, float4 v) {
    float largest = max(max(fabsf(v.x), fabsf(v.y)), max(fabsf(v.z), fabsf(v.w)));
    const u32 eight = 0xff << (lane() & 24);
    for (int step = 4; step; step /= 2)
      largest = max(largest, __shfl_xor_sync(eight, largest, step));
    const half2 scale = to_half2(largest / 127, 0);
    const float inverse = scale ? 1 / to_float2(scale).x : 0;
    auto code = [&](float x) {
      return u32(min(max(__float2int_rn(x * inverse), -127), 127) + 128);
    };
    store(&codes[token][at], code(v.x) | code(v.y) << 8 | code(v.z) << 16 | code(v.w) << 24);
    if (at % 32 == 0) scales[token][at / 32] = scale;
  }
};
#else
struct Page {
  u8 blocks[PAGE_TOKENS / 8 * EIGHT_KEYS_BYTES];

  void write(u32 token, u32 at, float4 v) { store(blocks + in_tile(token, at), to_half4(v)); }
};
#endif

template <class P>
P* find_page(P* cache, u32 page, u32 kv_head, bool values) {
  return (P*)((const u8*)cache + u64(page) * PAGE_STRIDE) + kv_head * 2 + values;
}

struct Heads {
  half* q;
  Page* cache;
  const float* rope;  // [position][pair][cosine, sine]

  static u32 within_part(int column) {
    return column - (column >= V_BEGIN ? V_BEGIN : column >= K_BEGIN ? K_BEGIN : 0);
  }

  float4 rotation(int position, int column) const {
    if (column >= V_BEGIN) return {1, 0, 1, 0};
    return load_constant<float4>(rope + u64(position) * HEAD_SIZE +
                                 within_part(column) % HEAD_SIZE);
  }

  void write(int row, u32 slot, int column, float4 v, float4 r) const {
    const float4 rotated = {v.x * r.x - v.y * r.y, v.x * r.y + v.y * r.x, v.z * r.z - v.w * r.w,
                            v.z * r.w + v.w * r.z};
    const u32 at = within_part(column);
    if (column < Q_SIZE) store(q + u64(row) * Q_SIZE + at, to_half4(rotated));
    if (column >= K_BEGIN && at < KV_SIZE)
      find_page(cache, slot / PAGE_TOKENS, at / HEAD_SIZE, column >= V_BEGIN)
          ->write(slot % PAGE_TOKENS, at % HEAD_SIZE, rotated);
  }
};
