// The grouped matmul of a mixture of experts: gate and up with their activation, or else DOWN.
//
// An item of work is one bucket of route.cu's times two panels of its expert: 64 gates and their
// ups, or 128 outputs of down. Items are short, so a block takes many, and its producers run on
// into the next while the consumers finish the last. They gather a bucket's rows on the way.
//
// Each output is summed from left to right by the loop of the dense matmuls, whatever the batch.
// Down leaves each of a row's experts' weighted results apart, for combine.cu to add in order.
// Reading each chosen expert once bounds all but the largest steps.
//
// Defines: DOWN, HIDDEN and SHARED_HIDDEN (the experts' widths; 0 for no shared one), ACTIVATION,
// BIASED, THREADS, RESIDENT, SHARED_BYTES, and those of routing.cuh and multiply.cuh. The matrices
// are those of the two warpgroups for a routed expert, and then for the shared one.
#define GATHERED 1
#include "gating.cuh"
#include "multiply.cuh"
#include "routing.cuh"
#include "step.cuh"

constexpr int CONSUMERS = 256, GATHERERS = THREADS - CONSUMERS;
static_assert(HOPPER || GATHERERS == COPIERS);

constexpr int HIDDEN_ROW = round_up(larger(HIDDEN, SHARED_HIDDEN), CHUNK);
constexpr int PARTS = DOWN ? WIDTH_TILES : ceil_div(larger(HIDDEN, SHARED_HIDDEN), PANEL_ROWS);
constexpr int ROUTED_PANELS = ceil_div(DOWN ? WIDTH : HIDDEN, PANEL_ROWS);

struct Shared {
  Stages stages;
  float exchange[DOWN ? 1 : SUMS / 2][CONSUMERS];
  Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "experts.py and experts.cu disagree");

struct Item {
  const Bucket* bucket;
  int expert, count, part;

  Item(const Bucket* buckets, int index) : bucket(buckets + index / PARTS), part(index % PARTS) {
    const int2 head = index < BUCKETS * PARTS ? load_fresh<int2>(bucket) : int2{};
    expert = head.x, count = head.y;
  }
  bool shared() const { return SHARED_HIDDEN && expert == EXPERTS; }
  int hidden() const { return shared() ? SHARED_HIDDEN : HIDDEN; }
  bool real() const { return DOWN || !SHARED_HIDDEN || part * PANEL_ROWS < hidden(); }
  int chunks() const { return DOWN ? ceil_div(hidden(), CHUNK) : WIDTH_TILES; }
  int matrix(int group) const { return 2 * shared() + group; }
  // A last tile of down may have only one panel, which both warpgroups then take.
  int panel(int group) const {
    const int own = DOWN ? min(2 * part + group, ROUTED_PANELS - 1) : part;
    return shared() ? own : expert * ROUTED_PANELS + own;
  }
};

// Calls f(item) for each of this block's, with the next one's loads under way.
inline void each_item(const Bucket* buckets, auto f) {
  int index = blockIdx.x;
  for (Item item(buckets, index); item.count;) {
    const Item next(buckets, index += gridDim.x);
    if (item.real()) f(item);
    item = next;
  }
}

// Sixteen threads copy a row's chunk.
inline void produce(Shared& shared, const Bucket* buckets, const half* input, Matrices matrices) {
  constexpr int APART = GATHERERS / 16, ROWS = ceil_div(TOKENS, APART);
  const int first = (threadIdx.x - CONSUMERS) / 16, column = threadIdx.x % 16 * 8;
  const bool copies_weights = !HOPPER || (uniform_warp() == CONSUMERS / 32 && is_copier());
  bool first_item = true;
  Cursor<STAGES> at;
  each_item(buckets, [&](const Item& item) {
    const int chunks = item.chunks();
    const int bytes[] = {piece_bytes(item.matrix(0)), piece_bytes(item.matrix(1))};
    const u8* weights[] = {find_piece(matrices, item.matrix(0), u64(item.panel(0)) * chunks),
                           find_piece(matrices, item.matrix(1), u64(item.panel(1)) * chunks)};
    auto copy_weights = [&](int stage) {
      if (!copies_weights) return;
      begin_copies(shared.full[stage], bytes[0] + bytes[1]);
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        copy<(TOKENS < 128)>(shared.stages.weights[stage][group], weights[group], bytes[group],
                             shared.full[stage]);
        weights[group] += bytes[group];
      }
    };
    int indices[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
      indices[i] = load_fresh<int>(&item.bucket->members[min(first + i * APART, TOKENS - 1)].index);

    // The first weights are on their way before the rows are known, or even computed.
    const int ahead = first_item ? min(STAGES, chunks) : 0;
#pragma unroll 1
    for (int stage = 0; stage < ahead; ++stage) copy_weights(stage);
    if (DOWN && first_item) wait_for_previous_kernel(), let_next_kernel_start();
    first_item = false;
    u32 offsets[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
      offsets[i] =
          DOWN ? indices[i] * HIDDEN_ROW + column : tiled(u32(indices[i]) / ROUTES, column);

#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, at.advance()) {
      if (chunk >= ahead) {
        shared.empty[at.stage].wait(at.parity ^ 1);
        copy_weights(at.stage);
      }
      const half* from = input + chunk * (DOWN ? CHUNK : tiled(0, CHUNK));
      const u32 to = shared_address(shared.stages.inputs[at.stage]);
#pragma unroll
      for (int i = 0; i < ROWS; ++i)
        if (const int token = first + i * APART; token < item.count)
          copy_16_async(to + sizeof(half) * tiled(token, column), from + offsets[i]);
      shared.full[at.stage].arrive_after_copies();
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

struct Biases {
  const float* of_group[2];  // [expert][output], padded to whole panels

  // Returns the biases of the two outputs that this thread has.
  float2 load(const Item& item) const {
    if (!BIASED || item.shared()) return {};
    const int group = warp() / 4;
    const float* own = (group ? of_group[1] : of_group[0]) + item.panel(group) * PANEL_ROWS +
                       output_of(0) % PANEL_ROWS;
    return {load_constant<float>(own), load_constant<float>(own + 8)};
  }
};

inline void consume(Shared& shared, const Bucket* buckets, Biases biases, void* out) {
  const int group = uniform_warp() / 4;
  Reader at;
  each_item(buckets, [&](const Item& item) {
    // The lanes of a warp hold the bucket's members between them.
    int indices[ceil_div(TOKENS, 32)];
    float factors[ceil_div(TOKENS, 32)];
#pragma unroll
    for (int i = 0; i < TOKENS; i += 32) {
      const Member* member = item.bucket->members + i + lane() % TOKENS;
      indices[i / 32] = load_fresh<int>(&member->index);
      factors[i / 32] = load_fresh<float>(DOWN ? &member->weight : &member->norm_factor);
    }
    auto for_sum = [](const auto& values, int i, int later = 0) {
      return __shfl_sync(ALL_LANES, values[i / 16], token_of(i) + later);
    };
    const float2 bias = biases.load(item);
    float sums[SUMS] = {};
    with_format(item.matrix(group),
                [&]<class Format>(Format) { multiply<Format>(shared, at, item.chunks(), sums); });

    if constexpr (DOWN) {
      wait_for_previous_kernel();
#pragma unroll
      for (int i = 0; i < SUMS; i += i % 2 ? 3 : 1) {  // a token's two are i and i + 2
        const int output = item.part * 128 + output_of(i);
        const float weight = for_sum(factors, i);
        float* own =
            static_cast<float*>(out) + u64(for_sum(indices, i)) * WIDTH_TILES * 128 + output;
        if (token_of(i) >= item.count) continue;
        auto padding = [&](int i) { return WIDTH % 128 && output + i >= WIDTH; };
        own[0] = padding(0) ? 0 : fmaf(sums[i], HEADROOM, bias.x) * weight;
        own[8] = padding(8) ? 0 : fmaf(sums[i + 2], HEADROOM, bias.y) * weight;
      }
    } else {
      // The warpgroup with the gates finishes the even tokens, and the one with the ups the odd.
#pragma unroll
      for (int i = 0; i < SUMS; i += i % 2 ? 3 : 1) {
        const float factor = for_sum(factors, i);
        sums[i] = fmaf(sums[i], factor, bias.x), sums[i + 2] = fmaf(sums[i + 2], factor, bias.y);
      }
      sync_threads<CONSUMERS>();  // the last item's `exchange` has been read
#pragma unroll
      for (int i = 0; i < SUMS; i += 2)
        shared.exchange[i / 2][threadIdx.x] = group ? sums[i] : sums[i + 1];
      sync_threads<CONSUMERS>();
#pragma unroll
      for (int i = 0; i < SUMS; i += 2) {
        const float other = shared.exchange[i / 2][threadIdx.x ^ 128];
        const float value =
            ACTIVATION(group ? other : sums[i], group ? sums[i + 1] : other, 1 / HEADROOM);
        const int index = for_sum(indices, i, group);
        if (token_of(i) + group < item.count)
          static_cast<half*>(
              out)[u64(index) * HIDDEN_ROW + item.part * PANEL_ROWS + output_of(i) % PANEL_ROWS] =
              to_half2(value, 0);
      }
    }
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    experts(const Step*, const Bucket* buckets, const half* input, Matrices matrices, Biases biases,
            void* out) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(GATHERERS + HOPPER);
    shared.empty[threadIdx.x].init(CONSUMERS);
    publish_shared();
  }
  __syncthreads();
  // Down starts only after this wait in gate and up, so it may read the buckets at once.
  if constexpr (!DOWN) wait_for_previous_kernel(), let_next_kernel_start();
  if (uniform_warp() >= CONSUMERS / 32) produce(shared, buckets, input, matrices);
  else consume(shared, buckets, biases, out);
}
