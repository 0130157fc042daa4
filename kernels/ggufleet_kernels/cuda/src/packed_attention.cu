// Flash attention within each of a step's packed inputs, straight from the rows of Q, K and V.
//
// A block takes 64 queries of one head, 16 to a warp, past their input's keys in tiles of 64. Both
// are counted from the input's first row, so where an input lies in the step changes no bit. The
// next tile is copied while this one is multiplied. Reads of shared memory bound it.
//
// Defines: HEAD_SIZE, HEADS, KV_HEADS, CAUSAL, K_BEGIN, V_BEGIN and ROW_SIZE (columns of `qkv`),
// RESIDENT, SHARED_BYTES, and those of activations.cuh and softmax.cuh
#include "activations.cuh"
#include "mma.cuh"
#include "packed.cuh"
#include "softmax.cuh"

constexpr int THREADS = 128, QUERIES = THREADS / 32 * 16;

using Tile = half[KEYS][HEAD_SIZE + 8];  // padded against bank conflicts
struct Stage {
  Tile keys, values;
};
static_assert(2 * sizeof(Stage) <= SHARED_BYTES, "pooling_recorder.py and this kernel disagree");

// Rows past the input's end become zeros: they are another input's, and might be NaN.
inline void copy_tile(Stage& stage, const half* head, int first_key, int length) {
  constexpr int PIECES = HEAD_SIZE / 8;
#pragma unroll
  for (int i = 0; i < KEYS * PIECES; i += THREADS) {
    const int key = (i + threadIdx.x) / PIECES, element = threadIdx.x % PIECES * 8;
    const bool real = first_key + key < length;
    const half* from = head + u64(min(first_key + key, length - 1)) * ROW_SIZE + element;
    copy_16_async(shared_address(&stage.keys[key][element]), from + K_BEGIN, real);
    copy_16_async(shared_address(&stage.values[key][element]), from + V_BEGIN, real);
  }
}

inline void attend(Stage* stages, const half* qkv, QueryTile tile, int head, half* out) {
  const half* input = qkv + u64(tile.first_row) * ROW_SIZE;
  const half* kv_head = input + head / (HEADS / KV_HEADS) * HEAD_SIZE;
  copy_tile(stages[0], kv_head, 0, tile.length);

  // A lane has a part of two rows. Those past the input's end repeat its last, and are not stored.
  const int first_query = tile.first_query + 16 * uniform_warp(), last = tile.length - 1;
  const int own[2] = {min(first_query + lane() / 4, last), min(first_query + lane() / 4 + 8, last)};
  uint4 queries[HEAD_SIZE / 16];
#pragma unroll
  for (int step = 0; step < HEAD_SIZE / 16; ++step) {
    auto pair = [&](int r, int element) {
      return load_fresh<half2>(input + u64(own[r]) * ROW_SIZE + head * HEAD_SIZE + 16 * step +
                               element + lane() % 4 * 2);
    };
    queries[step] = {pair(0, 0), pair(1, 0), pair(0, 8), pair(1, 8)};
  }

  const int last_seen[2] = {CAUSAL ? own[0] : last, CAUSAL ? own[1] : last};
  const int end = CAUSAL ? min(tile.first_query + QUERIES, tile.length) : tile.length;
  WeightedValues<2, HEAD_SIZE> mixed;
#pragma unroll 1
  for (int first_key = 0; first_key < end; first_key += KEYS) {
    const int turn = first_key / KEYS % 2;
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();  // this tile is here, and every warp is done with the last
    if (first_key + KEYS < end) copy_tile(stages[turn ^ 1], kv_head, first_key + KEYS, tile.length);
    if (first_query > last) continue;

    const int matrix = lane() / 8, within = lane() % 8;
    const u32 keys = shared_address(&stages[turn].keys[matrix / 2 * 8 + within][matrix % 2 * 8]);
    const u32 values =
        shared_address(&stages[turn].values[matrix % 2 * 8 + within][matrix / 2 * 8]);
    auto at = [](int key, int element) { return (key * (HEAD_SIZE + 8) + element) * sizeof(half); };

    Scores scores = {};
#pragma unroll
    for (int element = 0; element < HEAD_SIZE; element += 16)
#pragma unroll
      for (int key = 0; key < KEYS; key += 16) {
        const uint4 b = load_matrices(keys + at(key, element));
        mma(scores + key / 2, queries[element / 16], b.x, b.y);
        mma(scores + key / 2 + 4, queries[element / 16], b.z, b.w);
      }
    if (first_key + KEYS >= end) mask(scores, first_key, last_seen);
    Weights weights;
    mixed.weigh(scores, weights);
#pragma unroll
    for (int key = 0; key < KEYS; key += 16)
#pragma unroll
      for (int element = 0; element < HEAD_SIZE; element += 16) {
        const uint4 b = load_matrices_transposed(values + at(key, element));
        mma(mixed.values + element / 2, weights[key / 16], b.x, b.y);
        mma(mixed.values + element / 2 + 4, weights[key / 16], b.z, b.w);
      }
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    mixed.softmax[r].sum = warp_reduce<4>(mixed.softmax[r].sum, Add());
    half2 pairs[HEAD_SIZE / 8];
    mixed.normalize(r, pairs);
    if (first_query + lane() / 4 + 8 * r > last) continue;
#pragma unroll
    for (int i = 0; i < HEAD_SIZE / 8; ++i)
      store(out + tiled(tile.first_row + own[r], head * HEAD_SIZE + 8 * i + lane() % 4 * 2),
            pairs[i]);
  }
}

// The grid suits a step of whole query tiles. With short inputs, a block takes several.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    packed_attention(const PackedStep* step, const half* qkv, half* out) {
  extern __shared__ __align__(16) u8 memory[];
  let_next_kernel_start();
  wait_for_previous_kernel();
#pragma unroll 1
  for (int item = blockIdx.x; item < step->query_tiles * HEADS; item += gridDim.x) {
    attend(reinterpret_cast<Stage*>(memory), qkv, step->query_tile(item / HEADS), item % HEADS,
           out);
    __syncthreads();  // the next item's first tile overwrites the stages
  }
}
