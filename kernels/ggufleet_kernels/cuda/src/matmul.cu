// Quantized weights times activations: a model's dense matmuls, but for those that are large enough
// for matmul_persistent.cu.
//
// A block makes 128 outputs for TOKENS rows of the step. A producer streams packed weights and
// activations through a ring in shared memory. Each of eight consumer warps unpacks 16 rows of
// weights in registers and gives them to the tensor cores as the left operand, so 8 tokens cost
// what one does.
//
// With few tokens memory bounds it. The ring keeps tens of kilobytes in flight on each
// multiprocessor, and is filled with weights while the previous kernel is still finishing. With
// many tokens the tensor cores bound it, and the next steps are unpacked meanwhile.
//
// Batch-invariant split-K: the columns are cut into SPLITS, by the matrix's shape and the GPU's
// size. Each split is summed from zero, left to right, and then the splits are added, left to
// right. When there are too few tiles to fill the GPU, several BLOCKS share out each tile's splits,
// hand their sums over in global memory, and then share out its rows. For any BLOCKS and TOKENS the
// additions are the same. (A cluster could keep the sums in shared memory, but is placed so
// unevenly on the multiprocessors that it takes longer.)
//
// Defines: STARTS_NEXT_EARLY, THREADS, SHARED_BYTES, and those of prefetch.cuh and split_sums.cuh
#include "prefetch.cuh"
#include "split_sums.cuh"

struct Shared {
  union {
    Stages stages;
    float totals[TOKENS][128 + 4];  // padded against bank conflicts
  };
  Barrier full[STAGES], empty[STAGES], described, loaded;
  RowInfo rows[TOKENS];
  float unused;  // keeps a load that only warms the caches
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "tiling.py and matmul.cu disagree");

// The grid is (BLOCKS, token tiles, TILES), so blocks that share weights run together.
inline int first_row() { return blockIdx.y * TOKENS; }
inline int first_split() { return BLOCKS > 1 ? blockIdx.x * SPLITS / BLOCKS : 0; }
inline int end_split() {
  return BLOCKS == SPLITS ? first_split() + 1
         : BLOCKS > 1     ? (blockIdx.x + 1) * SPLITS / BLOCKS
                          : SPLITS;
}

// One thread runs this loop once a chunk, so it is kept to a few instructions.
inline void produce(Shared& shared, const half* input, Matrices matrices, int tokens) {
  // Every block reads the inputs from L2, so the spare rows at the end of a chunk are left out.
  const int input_bytes = HOPPER && TOKENS == 8 ? INPUT_BYTES - (8 - tokens) * 128 : INPUT_BYTES;
  const int begin = first_chunk(first_split()), chunks = first_chunk(end_split()) - begin;
  WeightStream weights(matrices, blockIdx.z, begin);
  input += tiled(first_row(), begin * CHUNK);
  auto copy_weights = [&](int stage) {
    weights.copy_next<(TOKENS < 128 || BLOCKS > 1)>(shared.stages.weights[stage], input_bytes,
                                                    shared.full[stage]);
  };
  auto copy_input = [&](int stage) {
    copy<false>(shared.stages.inputs[stage], input, input_bytes, shared.full[stage]);
    end_copies(shared.full[stage]);
    input += tiled(0, CHUNK);
  };

  const int ahead = min(STAGES, chunks);
#pragma unroll 1
  for (int stage = 0; stage < ahead; ++stage) copy_weights(stage);
  wait_for_previous_kernel();
  let_next_kernel_start();
#pragma unroll 1
  for (int stage = 0; stage < ahead; ++stage) copy_input(stage);
  Cursor<STAGES> at;
#pragma unroll 1
  for (int i = ahead; i < chunks; ++i, at.advance()) {
    shared.empty[at.stage].wait(at.parity);
    copy_weights(at.stage);
    copy_input(at.stage);
  }
  if constexpr (PREFETCHES) {
    shared.full[(chunks - 1) % STAGES].wait((chunks - 1) / STAGES % 2);
    shared.loaded.arrive();
  }
  stop_copying();
}

// Hands this block's splits over, or if it has them all, leaves their total in shared.totals.
template <class Format>
void consume(Shared& shared, float* handed, int tokens, Kept& kept) {
  Reader at;
  float total[SUMS] = {};
#pragma unroll 1
  for (int split = first_split(); split < end_split(); ++split) {
    float sums[SUMS] = {};
    multiply<Format, (Format::LOW < 16)>(shared, at, first_chunk(split + 1) - first_chunk(split),
                                         sums);
    if constexpr (BLOCKS > 1) post_split(handed, first_row(), tokens, split, sums, kept);
    else
#pragma unroll
      for (int i = 0; i < SUMS; ++i) total[i] = SPLITS == 1 ? sums[i] : total[i] + sums[i];
  }
  if constexpr (BLOCKS == 1) {
    sync_threads<CONSUMERS>();  // the totals overwrite the ring
#pragma unroll
    for (int i = 0; i < SUMS; ++i) shared.totals[token_of(i)][output_of(i)] = total[i];
  }
}

// After the consumers come a warp that prefetches and describes the rows, and then the producers.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    matmul(const Step* step, const half* input, Matrices matrices, float* handed,
           PrefetchTable prefetches, Epilogue epilogue) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int tokens = min(TOKENS, Epilogue::rows(step) - first_row());
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(COPIERS);
    shared.empty[threadIdx.x].init(CONSUMERS);
    if (threadIdx.x == 0) shared.described.init(32), shared.loaded.init(COPIERS);
    publish_shared();
  }
  __syncthreads();
  if (tokens <= 0) return wait_for_previous_kernel();  // so that this kernel cannot end before it

  // The rows that this block finishes.
  const int skipped = share() * ROUNDS * WARPS;
  const int first = first_row() + skipped, count = min(ROUNDS * WARPS, tokens - skipped);

  // A wide tile needs the registers that the other warps can spare.
  constexpr bool TRADE_REGISTERS = USE_WGMMA && TOKENS == 128;
  if (const int role = uniform_warp() - WARPS; role >= 0) {
    if constexpr (TRADE_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (role == 0) {
      if (STARTS_NEXT_EARLY) let_next_kernel_start();
      const Prefetcher prefetcher(prefetches, matrices, step, epilogue);
      prefetcher.run(STARTED);
      if (PREFETCHES && count > 0) {  // or the epilogue would wait for them behind the weights
        const auto constants = epilogue.per_column(blockIdx.z * 128 + 4 * lane());
        if (load<u32>(&constants) == ~0u) shared.unused = 0;
      }
      wait_for_previous_kernel();
      prefetcher.run(WAITED);
      for (int i = lane(); i < count; i += 32) shared.rows[i] = epilogue.describe(step, first + i);
      shared.described.arrive();
      if (PREFETCHES) shared.loaded.wait(0), prefetcher.run(LOADED);
    } else if (role <= ceil_div(COPIERS, 32) && is_copier()) {
      produce(shared, input, matrices, tokens);
    }
  } else {
    if constexpr (TRADE_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    wait_for_previous_kernel();
    Kept kept;
    with_format(Panel(blockIdx.z, uniform_warp() / 4).matrix,
                [&]<class Format>(Format) { consume<Format>(shared, handed, tokens, kept); });

    if (BLOCKS > 1 && (IN_FRAGMENTS ? 0 : uniform_warp()) >= count) return;
    shared.described.wait(0);
    constexpr bool TOTALS_SHARED = BLOCKS == 1 || IN_FRAGMENTS;
    auto ready = [&] {
      if constexpr (IN_FRAGMENTS) add_fragments(shared.totals, handed, first, count, kept);
      if constexpr (TOTALS_SHARED) sync_threads<CONSUMERS>();
    };
    auto total = [&](int i) {
      if constexpr (TOTALS_SHARED) return load<float4>(&shared.totals[i][4 * lane()]);
      else return look_at_row(handed, first + i);
    };
    constexpr int BATCH = TOTALS_SHARED ? 2 : 1;
    finish<ROUNDS, BATCH>(
        epilogue, blockIdx.z, first, count, uniform_warp(), [&](int i) { return shared.rows[i]; },
        ready, total);
  }
}
