// matmul_persistent.cu's work in tiles of 256 rows, for a matmul with splits. It makes the same
// additions in the same order.
//
// With 128 rows, unpacking holds the tensor cores up. With 256 a split's sums fill the registers,
// so the total of the splits before it is kept mostly in shared memory, where the finishers want it
// in the end. That leaves the ring little room, so a stage has only half of a chunk's columns.
//
// The finishers must be done with a tile when the next one's first split ends. They get its last
// rows halfway through that split, in the place of its first.
//
// Few registers are spare. When ptxas runs out, it moves accumulators that a wgmma is still
// writing, and says nothing. It has done so with two weight types and the QKV epilogue. So
// builder.py sends here only the types and the one epilogue whose results have been compared with
// decoding's. test_compile.py scans the machine code for such moves (see wgmma_hazards.py), but
// only of the kernels that it compiles: add a case there before sending another type or epilogue.
//
// Defines: BLOCKED (see store_blocked in matmul_persistent.cu), SHARED_BYTES, and those of
// persistent.cuh
#include "persistent.cuh"

constexpr int STORED_ROWS = 192, KEPT_ROWS = TOKENS - STORED_ROWS;  // the latter in registers
constexpr int STORED = STORED_ROWS / 2, KEPT = KEPT_ROWS / 2;       // of a thread's sums
constexpr int HALF_BYTES = INPUT_BYTES / 2;
constexpr int GROUP_BYTES = 8 * CHUNK / 2 * sizeof(half);  // eight rows of a stage
static_assert(TOKENS == 256 && SPLITS > 1 && STAGES == 3 && !Epilogue::GATED);

struct Shared {
  union {
    TotalRow totals[TOKENS];  // only a block's last tile may overwrite the ring
    struct {
      TotalRow stored[STORED_ROWS];
      u8 inputs[STAGES][HALF_BYTES];
      u8 weights[2][2][LARGEST_PIECE];  // They come with a chunk's first half.
    } ring;
  };
  Barrier full[STAGES], empty[STAGES];
  Barrier summed, summed_kept;  // the consumers have left a tile's first rows; its last
  Barrier begun, finished;      // the finishers have made room for those last; are done
  Barrier described;            // `rows` is the block's last tile's
  RowInfo rows[TOKENS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "tiling.py and matmul_wide.cu disagree");
static_assert(STORED_ROWS * sizeof(TotalRow) % GROUP_BYTES == 0, "the swizzle needs this");

inline void copy_half(u8* to, const half* chunk, int which, Barrier& full) {
  const u8* from = reinterpret_cast<const u8*>(chunk);
  constexpr int SHARE = TOKENS / 8 / CLUSTER;
  to += cluster_rank() * SHARE * GROUP_BYTES;
  from += (2 * cluster_rank() * SHARE + which) * GROUP_BYTES;
#pragma unroll
  for (int i = 0; i < SHARE; ++i)
    broadcast(to + i * GROUP_BYTES, from + 2 * i * GROUP_BYTES, GROUP_BYTES, full);
}

// A ring this shallow cannot hide memory's latency, so what it will want is brought into L2 first.
// Blocks that run at once share that work: those of a band's first rows take the weights, and each
// tile a slice of the inputs. `chunk` has just been copied, and `left` come after it.
inline void prefetch_ahead(const Item& item, const WeightStream& weights, const half* input,
                           int chunk, int left) {
  constexpr int AHEAD = 5, SLICE_ROWS = 16, SLICES = TOKENS / SLICE_ROWS;
  if (left <= AHEAD) return;
  if (item.first_row % (BAND * TOKENS) == 0) weights.prefetch_chunk(AHEAD);
  const int row = item.first_row + item.tile % SLICES * SLICE_ROWS;
  prefetch(input + tiled(row, (chunk + AHEAD) * CHUNK), INPUT_BYTES / SLICES);
}

inline void produce(Shared& shared, int rows, const half* input, Matrices matrices) {
  Cursor<STAGES> at;
  int count = 0;  // of chunks
  each_item(rows, [&](Item item) {
    const int begin = part_chunk(item.begin), end = part_chunk(item.end);
    WeightStream weights(matrices, item.tile, begin);
#pragma unroll 1
    for (int chunk = begin; chunk < end; ++chunk, ++count) {
#pragma unroll
      for (int which = 0; which < 2; ++which, at.advance()) {
        Barrier& full = shared.full[at.stage];
        shared.empty[at.stage].wait(at.parity ^ 1);
        if (which) begin_copies(full, HALF_BYTES);
        else weights.copy_next<ONE_ROW_TILE>(shared.ring.weights[count % 2], HALF_BYTES, full);
        if (!which && !count) wait_for_previous_kernel(), let_next_kernel_start();
        copy_half(shared.ring.inputs[at.stage], input + tiled(item.first_row, chunk * CHUNK), which,
                  full);
      }
      prefetch_ahead(item, weights, input, chunk, end - 1 - chunk);
    }
  });
  await_releases(shared, at);
}

struct Consumer {
  Shared& shared;
  Cursor<STAGES> at;
  int weights_at = 0;
  float kept[KEPT] = {};
  bool finishing = false;  // the finishers have the tile before, and `kept` is still of that one
  int parity = 0;          // of their barriers

  float& total(int i) { return shared.totals[token_of(i)][output_of(i)]; }
  void store_kept(int first_row) {
#pragma unroll
    for (int i = 0; i < KEPT; ++i) total(first_row / 2 + i) = kept[i];
  }

  template <class Format>
  void multiply_split(int chunks, float (&sums)[SUMS]) {
    const u32 inputs = shared_address(shared.ring.inputs[0]);
    const u64 first =
        BLOCKED ? operand(inputs, 128, GROUP_BYTES) : swizzled_operand(inputs, GROUP_BYTES);
    const int gives_way = uniform_warp() >= 4 ? chunks - 1 : -1;
    int held = 0, chunk = 0;
    pin(sums), wgmma_begin();
#pragma unroll 1
    do {
      OwnStrip<Format> weights;
#pragma unroll
      for (int which = 0; which < 2; ++which, at.advance()) {
        shared.full[at.stage].wait(at.parity);
        if (!which) weights.load(shared.ring.weights[weights_at][0]);
        const u64 descriptor = moved(first, at.stage * HALF_BYTES);
#pragma unroll
        for (int step = 0; step < STEPS / 2; ++step) {
          uint4 a = weights.fragment(which * STEPS / 2 + step);
          pin(a), wgmma_begin();
          wgmma<TOKENS, BLOCKED>(sums, a, descriptor + (BLOCKED ? 16 : 2) * step,
                                 step || which || chunk);
          wgmma_commit(), wgmma_wait<1>();
          if (!step && (which || chunk)) release_stage(shared.empty[held]);
          if (!step && !which) give_way(chunk == gives_way);
        }
        held = at.stage;
      }
      if (finishing && chunk == chunks / 2) {
        shared.begun.wait(parity);
        store_kept(0);
        shared.summed_kept.arrive();
      }
      weights_at ^= 1;
    } while (++chunk < chunks);
    if (gives_way < 0) wave_on();
    wgmma_wait<0>(), pin(sums);
    release_stage(shared.empty[held]);
  }

  template <class Format>
  void multiply_item(const Item& item, float* handed) {
    float sums[SUMS] = {};  // Left undefined, they make CUDA 12's ptxas serialize wgmma.
#pragma unroll 1
    for (int split = item.begin; split < item.end; ++split) {
      multiply_split<Format>(part_chunk(split + 1) - part_chunk(split), sums);
      if (finishing) shared.finished.wait(parity), parity ^= 1, finishing = false;
      if (split > item.begin) {
#pragma unroll
        for (int i = 0; i < SUMS; ++i) sums[i] += i < STORED ? total(i) : kept[i - STORED];
      } else if (split) {
        take_sums<16>(handed, [&](int i, float sum) { sums[i] += sum; });
      }
      if (split + 1 == item.end && item.end < PARTS) leave_sums(handed, sums);
#pragma unroll
      for (int i = 0; i < SUMS; ++i) (i < STORED ? total(i) : kept[i - STORED]) = sums[i];
    }
  }

  void run(int rows, float* handed, const Epilogue& epilogue) {
    Item last{};
    each_item(rows, [&](Item item) {
      with_format(Panel(item.tile, 0).matrix,
                  [&]<class Format>(Format) { multiply_item<Format>(item, handed); });
      finishing = item.tokens && !item.last;
      if (finishing) shared.summed.arrive();
      last = item;
    });
    if (!last.tokens) return;
    sync_consumers();  // the ring has been read
    store_kept(STORED_ROWS);
    shared.described.wait(0);
    sync_consumers();
    constexpr int ROWS = TOKENS / 2;
#pragma unroll 1
    for (int first = 0; first < last.tokens; first += ROWS)
      finish_last<ROWS>(shared.rows + first, shared.totals + first, epilogue,
                        {last.tile, last.first_row + first, min(last.tokens - first, ROWS)}, [] {});
  }
};

inline void finish_items(Shared& shared, const Step* step, const Epilogue& epilogue, int finisher) {
  constexpr int ROUNDS = 6;
  int parity = 0;
  each_item(Epilogue::rows(step), [&](Item item) {
    if (!item.tokens) return;
    describe_rows(shared.rows, step, epilogue, item, finisher);
    if (item.last) return shared.described.arrive();
    sync_threads<32 * FINISHERS>();
    shared.summed.doze(parity);
#pragma unroll 1
    for (int first = 0; first < TOKENS; first += KEPT_ROWS) {
      if (first == KEPT_ROWS) shared.begun.arrive();
      if (first == STORED_ROWS) shared.summed_kept.doze(parity);
      const Item part{item.tile, item.first_row + first, min(item.tokens - first, KEPT_ROWS)};
#pragma unroll 1
      for (int own = finisher; own < part.tokens; own += ROUNDS * FINISHERS)
        finish_rows<ROUNDS, 2, FINISHERS>(shared.rows + first, shared.totals + first % STORED_ROWS,
                                          epilogue, part, own, [] {});
    }
    shared.finished.arrive();
    parity ^= 1;
  });
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(CONSUMERS + 128, 1)
    matmul_wide(const Step* step, const half* input, Matrices matrices, float* handed,
                Epilogue epilogue) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(COPIERS);
    shared.empty[threadIdx.x].init(WARPS * RELEASES_OF_A_WARP);
    if (threadIdx.x == 0) {
      shared.summed.init(CONSUMERS), shared.summed_kept.init(CONSUMERS);
      shared.begun.init(32 * FINISHERS), shared.finished.init(32 * FINISHERS);
      shared.described.init(32 * FINISHERS);
    }
    publish_shared();
  }
  const int rows = Epilogue::rows(step);
  enter_cluster();

  if (const int role = uniform_warp() - WARPS; role >= 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 88;");
    if (role < FINISHERS) {
      wait_for_previous_kernel();
      finish_items(shared, step, epilogue, role);
    } else if (Shared& own = in_register(shared); is_copier()) {
      produce(own, rows, input, matrices);
    }
    leave_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
    wait_for_previous_kernel();
    Consumer{in_register(shared)}.run(rows, handed, epilogue);
    leave_cluster();
  }
}
