// The dense matmul on Hopper when there are tiles enough to keep every multiprocessor busy. It
// makes the same additions as matmul.cu, in the same order.
//
// One block stays on each multiprocessor and takes tile after tile, as schedule.cuh deals them.
// Its producer runs on into the next tile. Its consumers leave a tile's totals in shared memory and
// go on too, while three more warps run the epilogue. Gate and up finish their own tiles
// instead, which leaves room for 256 rows.
//
// The card's power limit bounds it, so what saves energy saves time: two blocks read their inputs
// from L2 only once, and a wider tile unpacks each weight for more rows.
//
// Defines: BLOCKED (see store_blocked), SHARED_BYTES, and those of persistent.cuh
#include "persistent.cuh"

constexpr int BURST = 2;  // steps that are unpacked at a time

// Each wave of gate and up reads all the inputs again. They stay in L2 if nothing else does.
constexpr bool STREAMS = Epilogue::GATED && TOKENS == 256;

// Chunks before the end of an item at which the second warpgroup gives way.
constexpr int LEAD = BLOCKED ? 2 : 0;

struct Shared {
  Stages stages;
  TotalRow totals[Epilogue::GATED ? 1 : TOKENS];
  Barrier full[STAGES], empty[STAGES];
  Barrier described;  // `rows` is the next tile's, and `totals` is free
  Barrier summed;     // the consumers are done with a tile
  RowInfo rows[TOKENS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "tiling.py and matmul_persistent.cu disagree");

inline int stage_before(int stage) { return (stage ? stage : STAGES) - 1; }

inline void produce(Shared& shared, int rows, const half* input, Matrices matrices) {
  Cursor<STAGES> at;
  bool first = true;
  each_item(rows, [&](Item item) {
    const int begin = part_chunk(item.begin), chunks = part_chunk(item.end) - begin;
    WeightStream weights(matrices, item.tile, begin);
    auto copy_weights = [&](int stage) {
      weights.copy_next<ONE_ROW_TILE || STREAMS>(shared.stages.weights[stage], INPUT_BYTES,
                                                 shared.full[stage]);
    };
    const int ahead = first ? min(STAGES, chunks) : 0;
#pragma unroll 1
    for (int stage = 0; stage < ahead; ++stage) copy_weights(stage);
    if (first) wait_for_previous_kernel(), let_next_kernel_start();
    first = false;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, at.advance()) {
      if (chunk >= ahead) {
        shared.empty[at.stage].wait(at.parity ^ 1);
        copy_weights(at.stage);
      }
      multicast(shared.stages.inputs[at.stage],
                input + tiled(item.first_row, (begin + chunk) * CHUNK), INPUT_BYTES,
                shared.full[at.stage]);
    }
  });
  // The consumers unpack one chunk ahead, even after their last.
  shared.empty[at.stage].wait(at.parity ^ 1);
  shared.full[at.stage].arrive();
  await_releases(shared, at);
}

// In place of OwnStrip: one HALF of a strip of gates above the same half of their ups, so that a
// thread has both.
template <int HALF>
struct GatesAndUps {
  Strip<FORMAT_0> gates;
  Strip<FORMAT_1> ups;

  void load(const u8* stage) {
    gates.load(stage + warp() % 4 * gates.BYTES);
    ups.load(stage + LARGEST_PIECE + warp() % 4 * ups.BYTES);
  }
  uint4 fragment(int step) const {
    const int pair = 4 * step + HALF;
    return {gates.weights(pair), ups.weights(pair), gates.weights(pair + 2), ups.weights(pair + 2)};
  }
};

// Adds an item's chunks to `total`, and leaves its last stage to be released. Each burst of steps
// is unpacked while the one before it is multiplied, even across the end of a chunk or of a split.
template <class Weights>
void multiply_item(Shared& shared, Cursor<STAGES>& at, int group, const Item& item,
                   float (&total)[SUMS]) {
  float split_sums[SUMS] = {};  // Left undefined, they make CUDA 12's ptxas serialize wgmma.
  auto& sums = SPLITS > 1 ? split_sums : total;
  Weights weights;
  uint4 a[BURST];
  auto unpack = [&](int step) {
#pragma unroll
    for (int j = 0; j < BURST; ++j) a[j] = weights.fragment(step + j);
    for (uint4& fragment : a) pin(fragment);
  };
  shared.full[at.stage].wait(at.parity);
  weights.load(shared.stages.weights[at.stage][0]);
  unpack(0);

  const u64 first =
      swizzled_operand(shared_address(shared.stages.inputs[0]), 8 * CHUNK * sizeof(half));
  int held = 0, split = item.begin;
  bool holds = false;
#pragma unroll 1
  do {
    int left = part_chunk(SPLITS > 1 ? split + 1 : item.end) - part_chunk(split);
    // After fewer chunks, the first warpgroup could wave the second on twice before it has gone.
    const bool leads = LEAD && left > STAGES;
    const int gives_way = leads && group ? LEAD : 0;
    bool add = SPLITS == 1;
    pin(sums);
    // Without this fence ptxas counts what set `sums` as part of the loop, and serializes wgmma.
    wgmma_begin();
    // Every instruction here takes the tensor cores' time, so nothing branches.
#pragma unroll 1
    do {
      const int stage = at.stage;
      const u64 descriptor = moved(first, stage * INPUT_BYTES);
      // With a lead, the chunk after the last would come too late to be unpacked ahead.
      if (!LEAD || left > 1) at.advance();
#pragma unroll
      for (int step = 0; step < STEPS; step += BURST) {
        wgmma_begin();
#pragma unroll
        for (int j = step; j < step + BURST; ++j)
          wgmma<TOKENS>(sums, a[j - step], descriptor + j / 4 * 64 + j % 4 * 2, j || add);
        wgmma_commit();
        const bool loads = step + 2 * BURST == STEPS;
        if (loads) shared.full[at.stage].wait(at.parity);
        wgmma_wait<1>();
        if (step == 0) release_stage(shared.empty[held], holds), held = stage, holds = true;
        unpack((step + BURST) % STEPS);
        if (loads) weights.load(shared.stages.weights[at.stage][0]);
        if (LEAD && step == 0) give_way(left == gives_way);
      }
      add = true;
    } while (--left);
    if (leads && !group) wave_on();
    if (LEAD) at.advance();
    wgmma_wait<0>();
    pin(sums);
#pragma unroll
    for (int i = 0; SPLITS > 1 && i < SUMS; ++i) total[i] += sums[i];
  } while (SPLITS > 1 && ++split < item.end);
}

#ifdef EPILOGUE_GATED
// Two tokens of one output, from the four sums that begin with the i-th.
inline half2 gated_pair(const Shared& shared, const float (&total)[SUMS], int i) {
  auto value = [&](int i) {
    const float factor = shared.rows[token_of(i)].factor;
    return ACTIVATION(total[i] * factor, total[i + 2] * factor, 1 / HEADROOM);
  };
  return to_half2(value(i), value(i + 1));
}

// For matmul_wide.cu, which can read each 8 rows by 64 columns of `tiled` as [column][row] instead.
// That is how a warp holds them, so it stores whole lines and waits for no other warp. Rows past
// the step's get values that are never finished.
inline void store_blocked(const Shared& shared, const Epilogue& epilogue, const Item& item,
                          const float (&total)[SUMS]) {
  half* out = epilogue.out + tiled(item.first_row, item.tile * PANEL_ROWS) +
              (warp() % 4 * 2 + warp() / 4) * 64 + lane() * 2;
#pragma unroll
  for (int i = 0; i < SUMS; i += 4)
    __stcs(reinterpret_cast<half2*>(out + tiled(2 * i, 0)), gated_pair(shared, total, i));
}

// Otherwise a warp has only 16 bytes of each row, and L2 is slow to take parts of sectors. So the
// tile is put together in `staging`, which holds inputs until both warpgroups are done.
inline void store_tiled(const Shared& shared, const Epilogue& epilogue, const Item& item,
                        const float (&total)[SUMS], u8* staging) {
  constexpr int ROW_BYTES = PANEL_ROWS * sizeof(half);
  half2 pairs[SUMS / 4];
#pragma unroll
  for (int i = 0; i < SUMS; i += 4) pairs[i / 4] = gated_pair(shared, total, i);
  sync_consumers();
  const int swizzled = (warp() % 4 * 2 + warp() / 4) ^ lane() % 8;
  const u32 own = shared_address(staging) + lane() * ROW_BYTES + swizzled * 16;
#pragma unroll
  for (int i = 0; i < SUMS / 4; i += 4)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     own + 8 * i * ROW_BYTES),
                 "r"(pairs[i]), "r"(pairs[i + 1]), "r"(pairs[i + 2]), "r"(pairs[i + 3])
                 : "memory");
  publish_shared();  // as the copy engine writes there next
  sync_consumers();
  const u32 row = threadIdx.x / 8;
  half* out = epilogue.out + tiled(item.first_row + row / 8 * 8, item.tile * PANEL_ROWS) +
              threadIdx.x % 64 * 8;
#pragma unroll
  for (int i = 0; i < TOKENS; i += CONSUMERS / 8)
    if (i + row < item.tokens) {
      const uint4 values = load<uint4>(staging + i * ROW_BYTES + threadIdx.x * 16);
      if constexpr (STREAMS) __stcs(reinterpret_cast<uint4*>(out + tiled(i, 0)), values);
      else store(out + tiled(i, 0), values);
    }
  __syncwarp();  // as one lane releases `staging` to the neighbour for all
}
#endif

inline void consume(Shared& shared, int rows, float* handed, const Epilogue& epilogue) {
  Cursor<STAGES> at;
  int parity = 0;
  const int group = uniform_warp() / 4;
  each_item(rows, [&](Item item) {
    float total[SUMS] = {};
    if (item.begin) take_sums<SUMS>(handed, [&](int i, float sum) { total[i] = sum; });
#ifdef EPILOGUE_GATED
    if (group) multiply_item<GatesAndUps<1>>(shared, at, group, item, total);
    else multiply_item<GatesAndUps<0>>(shared, at, group, item, total);
#else
    with_format(Panel(item.tile, group).matrix, [&]<class Format>(Format) {
      multiply_item<OwnStrip<Format>>(shared, at, group, item, total);
    });
#endif
    const int stage = stage_before(at.stage);
    const bool borrows = Epilogue::GATED && !BLOCKED && item.tokens;
    if (!borrows) release_stage(shared.empty[stage]);
    if (item.end < PARTS) leave_sums(handed, total);
    if (!item.tokens) return;
    shared.described.wait(parity);
#ifdef EPILOGUE_GATED
    if constexpr (BLOCKED) {
      store_blocked(shared, epilogue, item, total);
    } else {
      store_tiled(shared, epilogue, item, total, shared.stages.inputs[stage]);
      release_stage(shared.empty[stage]);
    }
    shared.summed.arrive();
#else
#pragma unroll
    for (int i = 0; i < SUMS; ++i) shared.totals[token_of(i)][output_of(i)] = total[i];
    shared.summed.arrive();
    if (item.last) finish_last<TOKENS>(shared.rows, shared.totals, epilogue, item, [&] { shared.summed.wait(parity); });
#endif
    parity ^= 1;
  });
}

inline void finish_items(Shared& shared, const Step* step, const Epilogue& epilogue, int finisher) {
  constexpr int ROUNDS = 8;
  int parity = 0;
  each_item(Epilogue::rows(step), [&](Item item) {
    if (!item.tokens) return;
    describe_rows(shared.rows, step, epilogue, item, finisher);
    shared.described.arrive();
    if (item.last) return;
    shared.summed.doze(parity);
    parity ^= 1;
#pragma unroll 1
    for (int own = finisher; !Epilogue::GATED && own < item.tokens; own += ROUNDS * FINISHERS)
      finish_rows<ROUNDS, 2, FINISHERS>(shared.rows, shared.totals, epilogue, item, own, [] {});
  });
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(CONSUMERS + 128, 1)
    matmul_persistent(const Step* step, const half* input, Matrices matrices, float* handed,
                      Epilogue epilogue) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(COPIERS);
    shared.empty[threadIdx.x].init(WARPS * RELEASES_OF_A_WARP);
    if (threadIdx.x == 0) shared.described.init(32 * FINISHERS), shared.summed.init(CONSUMERS);
    publish_shared();
  }
  const int rows = Epilogue::rows(step);
  enter_cluster();

  if (const int role = uniform_warp() - WARPS; role >= 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Epilogue::GATED ? 72 : 88));
    if (role < FINISHERS) {
      wait_for_previous_kernel();
      finish_items(shared, step, epilogue, role);
    } else if (Shared& own = in_register(shared); is_copier()) {
      produce(own, rows, input, matrices);
    }
    leave_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Epilogue::GATED ? 216 : 208));
    wait_for_previous_kernel();
    consume(in_register(shared), rows, handed, epilogue);
    leave_cluster();
  }
}
