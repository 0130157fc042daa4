// Head norms, RoPE and the KV write. Q, K, V and the gate come as one vector, each part padded to a
// multiple of 128. A layer that reads another's cache has no K and V.
//
// Defines: HEAD_SIZE, HEADS, KV_HEADS, WRITES_KV, OUTPUT_GATE, KV_Q8, PAGE_STRIDE, CACHE_GROUP, and
// for `Heads` NORMED_PARTS (0, 2 for Q and K, or 3 for V too), Q_EPSILON, K_EPSILON and V_EPSILON
#pragma once
#include "gating.cuh"
#include "step.cuh"

constexpr int Q_SIZE = HEADS * HEAD_SIZE, KV_SIZE = KV_HEADS * HEAD_SIZE;
// A row of queries is followed by the sigmoids of its gate.
constexpr int Q_STRIDE = (1 + OUTPUT_GATE) * Q_SIZE;

// A head too wide for a tile of it to share a block's memory with the next is cached in slices.
constexpr int SLICES = ceil_div(HEAD_SIZE, 256), SLICE = HEAD_SIZE / SLICES;

// Attention reads fp16 in blocks of 8 keys by 8 elements, which suits both ldmatrix and wgmma.
constexpr int BLOCK_BYTES = 128, EIGHT_KEYS_BYTES = SLICE / 8 * BLOCK_BYTES;
inline u32 in_tile(u32 key, u32 element) {
  return key / 8 * EIGHT_KEYS_BYTES + element / 8 * BLOCK_BYTES + key % 8 * 16 + element % 8 * 2;
}

// A layer's page is [KV head][K, V][slice] of these, and its pages are PAGE_STRIDE bytes apart.
#if KV_Q8
struct Page {
  u8 codes[PAGE_TOKENS][SLICE];  // plus 128
  half scales[PAGE_TOKENS][SLICE / 32];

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

// The first slice of a head's keys. Its values follow SLICES later.
template <class P>
P* find_page(P* cache, u32 page, u32 kv_head) {
  return (P*)((const u8*)cache + u64(page) * PAGE_STRIDE) + kv_head * 2 * SLICES;
}

#ifdef NORMED_PARTS
constexpr int KV_COLUMNS = WRITES_KV * round_up(KV_SIZE, 128);
constexpr int K_BEGIN = round_up(Q_SIZE, 128), V_BEGIN = K_BEGIN + KV_COLUMNS,
              GATE_BEGIN = V_BEGIN + KV_COLUMNS;
constexpr int NORMED_COLUMNS = NORMED_PARTS ? K_BEGIN + (NORMED_PARTS - 1) * KV_COLUMNS : 0;

struct Heads {
  half* q;
  Page* cache;
  const float* rope;   // [position][pair][cosine, sine]
  const float* gains;  // of the head norms, by column

  static u32 within_part(int column) {
    return column - (OUTPUT_GATE && column >= GATE_BEGIN ? GATE_BEGIN
                     : column >= V_BEGIN                 ? V_BEGIN
                     : column >= K_BEGIN                 ? K_BEGIN
                                                         : 0);
  }

  // `squares` is the sum over the head that `column` is in.
  static float norm_factor(float squares, int column) {
    const float epsilon = column < K_BEGIN ? Q_EPSILON : column < V_BEGIN ? K_EPSILON : V_EPSILON;
    return rsqrtf(squares / HEAD_SIZE + epsilon);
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
    if (OUTPUT_GATE && column >= GATE_BEGIN) {
      if (at < Q_SIZE)
        store(q + u64(row) * Q_STRIDE + Q_SIZE + at,
              to_half4({sigmoid(v.x), sigmoid(v.y), sigmoid(v.z), sigmoid(v.w)}));
      return;
    }
    if (column < Q_SIZE) store(q + u64(row) * Q_STRIDE + at, to_half4(rotated));
    if (WRITES_KV && column >= K_BEGIN && at < KV_SIZE) {
      Page* keys = find_page(cache, slot / PAGE_TOKENS, at / HEAD_SIZE);
      keys[(column >= V_BEGIN) * SLICES + at % HEAD_SIZE / SLICE].write(slot % PAGE_TOKENS,
                                                                        at % SLICE, rotated);
    }
  }
};
#endif
