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
// LANES lanes share a column of state, and each holds VECTORS float4s of it.
constexpr int LANES = 8, VECTORS = HEAD_SIZE / LANES / 4;
constexpr int STATE_THREADS = COLUMNS / LANE_COLUMNS * LANES;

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

struct DeltaNet {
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

// A position's q and k, a block's part of its v, and its gates.
constexpr int TOKEN_SIZE = 2 * HEAD_SIZE + COLUMNS;
struct alignas(16) Token {
  float vectors[TOKEN_SIZE];
  float decay, beta;
};

// Makes the Tokens of up to POSITIONS consecutive positions. The block's first TEAM threads call.
template <int POSITIONS, int TEAM>
struct Convolution {
  static constexpr int WARPS = TEAM / 32;
  static_assert(POSITIONS <= TEAM);
  alignas(16) half inputs[HISTORY + POSITIONS][TOKEN_SIZE + 16];  // 8 heads' betas and alphas too
  alignas(16) float weights[TAPS][TOKEN_SIZE];

  // Returns where element i of a row of `inputs` lies in a row of the projections.
  static int channel(int head, int first_column, int i) {
    if (i < 2 * HEAD_SIZE)
      return i / HEAD_SIZE * KEYS_SIZE + head % KEY_HEADS * HEAD_SIZE + i % HEAD_SIZE;
    if (i < TOKEN_SIZE) return 2 * KEYS_SIZE + head * HEAD_SIZE + first_column + i - 2 * HEAD_SIZE;
    return (i == TOKEN_SIZE ? BETA_BEGIN : ALPHA_BEGIN) + head / 8 * 8;
  }

  void fetch_weights(const DeltaNet& layer, int head, int first_column) {
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < TAPS * TOKEN_SIZE; i += 4 * TEAM)
      copy_16_async(
          shared_address(weights[0] + i),
          layer.conv + i / TOKEN_SIZE * CHANNELS + channel(head, first_column, i % TOKEN_SIZE));
  }

  // Starts copying the inputs for positions `first` to `end`. Those before the sequence are zeros.
  void fetch(const DeltaNet& layer, const RecurrentRun& run, int head, int first_column, int first,
             int end) {
#pragma unroll 1
    for (int t = uniform_warp(); t < HISTORY + end - first; t += WARPS) {
      const int position = first - HISTORY + t;
      const half* row = position < 0 ? layer.projections : layer.input(run, position);
#pragma unroll
      for (int at = 0; at < TOKEN_SIZE + 16; at += 8 * 32)
        if (const int i = at + 8 * lane(); i < TOKEN_SIZE + 16)
          copy_16_async(shared_address(inputs[t] + i), row + channel(head, first_column, i),
                        position >= 0);
    }
  }

  // Waits for the inputs. A warp takes a position at a time.
  void convolve(int head, float2 decay, int count, Token* tokens) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    sync_threads<TEAM>();
    if (const int t = TEAM - 1 - threadIdx.x; t < count) {
      const half* logits = inputs[HISTORY + t] + TOKEN_SIZE + head % 8;
      const float alpha = to_float2(logits[8]).x + decay.y;
      const float softplus = alpha > 20 ? alpha : log1pf(expf(alpha));
      tokens[t].decay = expf(decay.x * softplus), tokens[t].beta = sigmoid(to_float2(logits[0]).x);
    }
    auto width = [](int part) { return part == 2 ? COLUMNS : HEAD_SIZE; };
    auto element = [&](int part) { return part * HEAD_SIZE + min(4 * lane(), width(part) - 4); };
#pragma unroll 1
    for (int t = uniform_warp(); t < count; t += WARPS) {
      float4 x[3] = {};
#pragma unroll
      for (int part = 0; part < 3; ++part) {
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap)
          x[part] = fma(load<float4>(weights[tap] + element(part)),
                        to_float4(load<uint2>(inputs[t + tap] + element(part))), x[part]);
        x[part] = silu(x[part]);
      }
      // The first half of the warp adds up q's squares, and the second k's.
      const float q = sum(x[0] * x[0]) * DeltaNet::in_head(),
                  k = sum(x[1] * x[1]) * DeltaNet::in_head();
      const bool upper = lane() & 16;
      const float half_sum = (upper ? k : q) + __shfl_xor_sync(ALL_LANES, upper ? q : k, 16);
      const float own = fast_inverse_root(warp_reduce<16>(half_sum, Add()) + 1e-6f);
      const float other = __shfl_xor_sync(ALL_LANES, own, 16);
      x[0] = x[0] * ((upper ? other : own) * fast_inverse_root(HEAD_SIZE));
      x[1] = x[1] * (upper ? own : other);
#pragma unroll
      for (int part = 0; part < 3; ++part)
        if (4 * lane() < width(part)) store(tokens[t].vectors + element(part), x[part]);
    }
    sync_threads<TEAM>();
  }
};

// A lane's share of LANE_COLUMNS columns of one head's state.
struct State {
  using Column = float4[VECTORS];
  Column columns[LANE_COLUMNS];
  int offset;  // in a slot's state

  // Neighbouring lanes have the same rows, which halves the cost of their loads from shared memory.
  // Those loads and the shuffles bound a prompt as much as its arithmetic does.
  static int column() { return (warp() % (STATE_THREADS / 32) * 4 + lane() % 4) * LANE_COLUMNS; }
  static int row(int vector) { return (vector * LANES + lane() / 4) * 4; }
  // The column whose result this lane ends up with, as do RESULT_LANES - 1 others.
  static constexpr int RESULT_LANES = LANES / LANE_COLUMNS;
  static int result_column() { return column() + lane() / 4 / RESULT_LANES; }

  State(const DeltaNet& layer, const RecurrentRun& run, int head, int first_column)
      : offset((head * HEAD_SIZE + first_column + column()) * HEAD_SIZE) {
    each(layer, run.source, [&](float4& own, float4* stored) {
      own = run.source == run.NO_SLOT ? float4{} : __ldcs(stored);
    });
  }

  void each(const DeltaNet& layer, int slot, auto f) {
    float* corner = layer.slots[slot].state[0][0] + offset;
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; ++c)
#pragma unroll
      for (int i = 0; i < VECTORS; ++i)
        f(columns[c][i], reinterpret_cast<float4*>(corner + c * HEAD_SIZE + row(i)));
  }

  // This lane's share of each column's dot product with a vector.
  void multiply(const float* vector, float* sums) const {
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; ++c) {
      float even = 0, odd = 0;
#pragma unroll
      for (int i = 0; i < VECTORS; ++i) {
        const float4 a = columns[c][i], b = load<float4>(vector + row(i));
        even = fmaf(a.z, b.z, fmaf(a.x, b.x, even));
        odd = fmaf(a.w, b.w, fmaf(a.y, b.y, odd));
      }
      sums[c] = even + odd;
    }
  }

  // Takes in a token if UPDATE, and if ANSWER writes the results of the one before it. Both read
  // the same state, so each one's arithmetic fills the other's wait for its shuffles.
  template <bool UPDATE, bool ANSWER>
  void step(const Token* token, float* results) {
    float sums[LANE_COLUMNS], answers[LANE_COLUMNS];
    const float* k = token->vectors + HEAD_SIZE;
    if constexpr (UPDATE) multiply(k, sums);
    if constexpr (ANSWER) multiply(token[-1].vectors, answers);
    // Both are summed as a butterfly. Each answer is needed in one lane only, so at every round a
    // lane passes on half of its answers and keeps the rest.
#pragma unroll
    for (int apart = 16; apart >= 4; apart /= 2) {
      const int kept = LANE_COLUMNS * apart / 32;
#pragma unroll
      for (int c = 0; c < LANE_COLUMNS; ++c) {
        if (UPDATE) sums[c] += __shfl_xor_sync(ALL_LANES, sums[c], apart);
        if (ANSWER && c < max(kept, 1)) {
          const float low = answers[c], high = answers[c + kept];
          const bool upper = lane() & apart;
          answers[c] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, apart);
        }
      }
    }
    if constexpr (UPDATE) {
      const float2 gates = load<float2>(&token->decay);
#pragma unroll
      for (int c = 0; c < LANE_COLUMNS; ++c) {
        const float delta = gates.y * fmaf(-gates.x, sums[c], k[HEAD_SIZE + column() + c]);
#pragma unroll
        for (int i = 0; i < VECTORS; ++i)
          columns[c][i] =
              fma(load<float4>(k + row(i)), {delta, delta, delta, delta}, columns[c][i] * gates.x);
      }
    }
    if (ANSWER && lane() / 4 % RESULT_LANES == 0) *results = answers[0];
  }

  // Goes through the tokens of positions `from` to `to`, and writes the state wherever the run
  // wants it kept. The results of the run's rows go to `results`, STRIDE apart.
  template <int STRIDE, int AT_ONCE>
  void advance(const DeltaNet& layer, const RecurrentRun& run, const Token* token, int from, int to,
               float* results) {
    const int start = run.start, settle = run.settle;
    results += result_column();
    while (from < to) {
      int stop = from < settle ? min(to, settle) : to, slot = run.NO_SLOT;
#pragma unroll
      for (const auto snapshot : run.snapshots)
        if (snapshot.slot != run.NO_SLOT && from < snapshot.position && snapshot.position <= stop)
          stop = snapshot.position, slot = snapshot.slot;

#pragma unroll 1
      for (const int end = min(stop, max(from, start) + 1); from < end; ++from)
        step<true, false>(token++, nullptr);
      float* result = results + (from - 1 - start) * STRIDE;
#pragma unroll AT_ONCE
      for (; from < stop; ++from, result += STRIDE) step<true, true>(token++, result);
      if (stop > start) step<false, true>(token, result);

      if (slot != run.NO_SLOT) save(layer, slot);
      if (stop == settle) save(layer, run.slot);
    }
  }

  // A run that settles where it begins has to copy its state, if that is in another slot.
  void begin(const DeltaNet& layer, const RecurrentRun& run) {
    if (run.settle == run.position && run.slot != run.source) save(layer, run.slot);
  }
  void save(const DeltaNet& layer, int slot) {
    each(layer, slot, [](float4 own, float4* stored) { __stcs(stored, own); });
  }
};
