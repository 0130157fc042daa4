// The arithmetic of a Gated DeltaNet, which ggufleet_kernels.weights.DeltaNet defines, and the
// slots of state that ggufleet.step.STATE describes.
//
// Prompts and decoding both run the plain recurrence, a token at a time, with these functions. The
// usual chunked form for prompts would sum in another order, and a token's bits would then depend
// on how it was computed. Every column of a head's state is a chain of its own, so there is still
// work for the whole GPU: eight lanes share a column, and keep it in registers.
//
// Defines: HEAD_SIZE, HEADS, KEY_HEADS, COLUMNS (of a head, for a block), LANE_COLUMNS, EPSILON,
// and those of activations.cuh
#pragma once
#include "activations.cuh"
#include "gating.cuh"
#include "step.cuh"

constexpr int TAPS = 4, HISTORY = TAPS - 1, RING = 16;
constexpr int LANES = 8, VECTORS = HEAD_SIZE / LANES / 4;  // to a column; of four rows, in a lane
constexpr int THREADS = COLUMNS / LANE_COLUMNS * LANES, WARPS = THREADS / 32;

// A row of the projections is q, k and v, then beta, alpha and the gate, each padded to a tile.
constexpr int KEYS_SIZE = KEY_HEADS * HEAD_SIZE, VALUES_SIZE = HEADS * HEAD_SIZE;
constexpr int CHANNELS = 2 * KEYS_SIZE + VALUES_SIZE;
constexpr int BETA_BEGIN = round_up(CHANNELS, 128), ALPHA_BEGIN = BETA_BEGIN + round_up(HEADS, 128);
constexpr int GATE_BEGIN = ALPHA_BEGIN + round_up(HEADS, 128);
constexpr int ROW_SIZE = GATE_BEGIN + round_up(VALUES_SIZE, 128);

struct Slot {
  float state[HEADS][HEAD_SIZE][HEAD_SIZE];  // [head][element of v][element of k]
  half ring[RING][GATE_BEGIN];               // rows of the projections, less their gate
};
static_assert(sizeof(Slot) == SLOT_BYTES, "delta_net.py and delta_rule.cuh disagree");

struct Layer {
  const half* projections;
  Slot* slots;
  const float* conv;   // [tap][channel]
  const float* decay;  // [head][rate, bias]
  const float* gain;
  half* out;

  const half* input(const RecurrentRun& run, int position) const {
    return position < run.start ? slots[run.source].ring[position % RING]
                                : projections + u64(run.row + position - run.start) * ROW_SIZE;
  }

  // Copies eight columns of the inputs to the rings that need them. Snapshots come first, since a
  // long run overwrites the ring that they may read.
  void keep_inputs(const RecurrentRun& run, int column) const {
    auto keep = [&](int slot, int from, int to) {
      for (int position = max(from, 0); position < to; ++position)
        store(slots[slot].ring[position % RING] + column,
              load_fresh<uint4>(input(run, position) + column));
    };
#pragma unroll
    for (const auto snapshot : run.snapshots)
      if (snapshot.slot != run.NO_SLOT)
        keep(snapshot.slot, snapshot.position - HISTORY, snapshot.position);
    keep(run.slot, max(run.settle - HISTORY, run.slot == run.source ? run.start : 0), run.end);
  }

  // A warp finishes one head of one row, with four elements in each lane that is `in_head`.
  static bool in_head() { return 4 * lane() < HEAD_SIZE; }
  uint2 read_gate(int row, int head) const {
    const half* gate = projections + u64(row) * ROW_SIZE + GATE_BEGIN + head * HEAD_SIZE;
    return in_head() ? load_fresh<uint2>(gate + 4 * lane()) : uint2{};
  }
  float4 read_gain() const {
    return in_head() ? load_constant<float4>(gain + 4 * lane()) : float4{};
  }
  void write(int row, int head, float4 result, float4 gain, uint2 gate) const {
    const float factor = rsqrtf(warp_reduce(sum(result * result), Add()) / HEAD_SIZE + EPSILON);
    if (in_head())
      store(out + tiled(row, head * HEAD_SIZE + 4 * lane()),
            to_half4(result * factor * gain * silu(to_float4(gate))));
  }
};

// What a block needs of up to POSITIONS consecutive positions, from `first` on.
template <int POSITIONS>
struct Tokens {
  static constexpr int SIZE = 2 * HEAD_SIZE + COLUMNS;      // q, k and this block's part of v
  alignas(16) half inputs[HISTORY + POSITIONS][SIZE + 16];  // then 8 heads' betas, and their alphas
  alignas(16) float conv[TAPS][SIZE];
  alignas(16) float vectors[POSITIONS][SIZE];
  float2 gates[POSITIONS];  // (decay, beta)

  // Where element i of the above lies in a row of the projections.
  static int channel(int head, int first_column, int i) {
    if (i < 2 * HEAD_SIZE)
      return i / HEAD_SIZE * KEYS_SIZE + head % KEY_HEADS * HEAD_SIZE + i % HEAD_SIZE;
    if (i < SIZE) return 2 * KEYS_SIZE + head * HEAD_SIZE + first_column + i - 2 * HEAD_SIZE;
    return (i == SIZE ? BETA_BEGIN : ALPHA_BEGIN) + head / 8 * 8;
  }

  void fetch_conv(const Layer& layer, int head, int first_column) {
    for (int i = 4 * threadIdx.x; i < TAPS * SIZE; i += 4 * THREADS)
      copy_16_async(shared_address(conv[0] + i),
                    layer.conv + i / SIZE * CHANNELS + channel(head, first_column, i % SIZE));
  }

  // Starts copying the inputs of positions `from` to `to`. Those before the sequence are zeros.
  void fetch(const Layer& layer, const RecurrentRun& run, int head, int first_column, int first,
             int from, int to) {
    for (int i = 8 * lane(); i < SIZE + 16; i += 8 * 32) {
      const int column = channel(head, first_column, i);
      for (int position = from + warp(); position < to; position += WARPS)
        copy_16_async(shared_address(inputs[HISTORY + position - first] + i),
                      position < 0 ? layer.projections : layer.input(run, position) + column,
                      position >= 0);
    }
  }

  // Waits for the inputs, and fills `vectors` and `gates` from index `from` to `to`. A warp takes
  // the q, k or v of a position, BATCH at a time to hide their latency.
  template <int BATCH>
  void convolve(int head, float2 decay, int from, int to) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    for (int item = 3 * from + uniform_warp(); item < 3 * to; item += BATCH * WARPS) {
      float4 results[BATCH];
      auto width = [](int part) { return part == 2 ? COLUMNS : HEAD_SIZE; };
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        const int own = min(item + j * WARPS, 3 * to - 1), t = own / 3, part = own % 3;
        const int i = part * HEAD_SIZE + min(4 * lane(), width(part) - 4);
        float4 x = {};
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap)
          x = fma(load<float4>(conv[tap] + i), to_float4(load<uint2>(inputs[t + tap] + i)), x);
        x = silu(x);
        const float squares = warp_reduce(Layer::in_head() ? sum(x * x) : 0, Add());
        const float length = part == 0 ? rsqrtf(HEAD_SIZE) : 1;
        results[j] = x * (part == 2 ? 1 : rsqrtf(squares + 1e-6f) * length);
      }
#pragma unroll
      for (int j = 0; j < BATCH; ++j)
        if (const int own = item + j * WARPS; own < 3 * to && 4 * lane() < width(own % 3))
          store(vectors[own / 3] + own % 3 * HEAD_SIZE + 4 * lane(), results[j]);
    }
    if (const int t = to - THREADS + threadIdx.x; t >= from) {  // the last warp has least to do
      const half* logits = inputs[HISTORY + t] + SIZE + head % 8;
      const float alpha = to_float2(logits[8]).x + decay.y;
      const float softplus = alpha > 20 ? alpha : log1pf(expf(alpha));
      gates[t] = {expf(decay.x * softplus), sigmoid(to_float2(logits[0]).x)};
    }
    __syncthreads();
  }
};

// A lane's share of LANE_COLUMNS columns of one head's state.
struct State {
  using Column = float4[VECTORS];
  Column columns[LANE_COLUMNS];
  int offset;  // in a slot's state

  static int column() { return threadIdx.x / LANES * LANE_COLUMNS; }  // its first, in the block
  static int row(int vector) { return (vector * LANES + lane() % LANES) * 4; }

  State(const Layer& layer, const RecurrentRun& run, int head, int first_column)
      : offset((head * HEAD_SIZE + first_column + column()) * HEAD_SIZE) {
    each(layer, run.source, [&](float4& own, float4* stored) {
      own = run.source == run.NO_SLOT ? float4{} : __ldcs(stored);
    });
  }

  void each(const Layer& layer, int slot, auto f) {
    float* corner = layer.slots[slot].state[0][0] + offset;
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; ++c)
#pragma unroll
      for (int i = 0; i < VECTORS; ++i)
        f(columns[c][i], reinterpret_cast<float4*>(corner + c * HEAD_SIZE + row(i)));
  }

  static float dot(const Column& a, const Column& b) {
    float even = 0, odd = 0;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      even = fmaf(a[i].z, b[i].z, fmaf(a[i].x, b[i].x, even));
      odd = fmaf(a[i].w, b[i].w, fmaf(a[i].y, b[i].y, odd));
    }
    return warp_reduce<LANES>(even + odd, Add());
  }

  // Takes in one token. If it is not only replayed, its results go to `results`.
  template <bool REPLAY>
  void update(const float* vectors, float2 gates, float* results) {
    Column q, k;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i)
      q[i] = load<float4>(vectors + row(i)), k[i] = load<float4>(vectors + HEAD_SIZE + row(i));
    float own[LANE_COLUMNS];
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; ++c) {
      const float v = vectors[2 * HEAD_SIZE + column() + c];
      const float delta = gates.y * fmaf(-gates.x, dot(columns[c], k), v);
#pragma unroll
      for (int i = 0; i < VECTORS; ++i)
        columns[c][i] = fma(k[i], {delta, delta, delta, delta}, columns[c][i] * gates.x);
      if (!REPLAY) own[c] = dot(columns[c], q);
    }
    if (!REPLAY && lane() % LANES == 0)
#pragma unroll
      for (int c = 0; c < LANE_COLUMNS; ++c) results[column() + c] = own[c];
  }

  // Goes from position `from` to `to`, and writes the state wherever the run wants it kept.
  // `results(position)` says where a token's go.
  template <int AT_ONCE>
  void advance(const Layer& layer, const RecurrentRun& run, const auto& tokens, int first, int from,
               int to, auto results) {
    while (from < to) {
      int stop = to, slot = run.NO_SLOT;
      if (from < run.start) stop = min(stop, run.start);
      if (from < run.settle) stop = min(stop, run.settle);
#pragma unroll
      for (const auto snapshot : run.snapshots)
        if (snapshot.slot != run.NO_SLOT && from < snapshot.position && snapshot.position <= stop)
          stop = snapshot.position, slot = snapshot.slot;

      if (from < run.start) {
#pragma unroll 1
        for (; from < stop; ++from)
          update<true>(tokens.vectors[from - first], tokens.gates[from - first], nullptr);
      } else {
#pragma unroll AT_ONCE
        for (; from < stop; ++from)
          update<false>(tokens.vectors[from - first], tokens.gates[from - first], results(from));
      }
      if (slot != run.NO_SLOT) save(layer, slot);
      if (stop == run.settle) save(layer, run.slot);
    }
  }

  // A run that settles where it begins has to copy its state, if that is in another slot.
  void begin(const Layer& layer, const RecurrentRun& run) {
    if (run.settle == run.position && run.slot != run.source) save(layer, run.slot);
  }
  void save(const Layer& layer, int slot) {
    each(layer, slot, [](float4 own, float4* stored) { __stcs(stored, own); });
  }
};
