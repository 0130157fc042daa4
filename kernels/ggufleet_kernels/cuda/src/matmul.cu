// Quantized weights times activations: every dense matmul of a model, at every batch size.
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
// right. When there are too few tiles to fill the GPU, several BLOCKS share out each tile's splits
// and leave their sums in global memory. For any BLOCKS and TOKENS the additions are the same. (A
// cluster could keep the sums in shared memory, but is placed so unevenly on the multiprocessors
// that it takes longer.)
//
// Defines: MATRICES (up to four that share the input), BEGIN_1..3 (their first tiles), CHUNKS,
// BLOCKS, COMBINE (whether combine.cu follows), THREADS, RESIDENT, SHARED_BYTES, and those of
// multiply.cuh and finish.cuh
#include "finish.cuh"
#include "multiply.cuh"

struct Shared {
  union {
    Stages stages;
    float totals[TOKENS][128 + 4];  // padded against bank conflicts
  };
  Barrier full[STAGES], empty[STAGES], described;
  RowInfo rows[TOKENS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "tiling.py and matmul.cu disagree");

// The grid is (BLOCKS, token tiles, TILES), so blocks that share weights run together.
inline int first_row() { return blockIdx.y * TOKENS; }
inline int first_chunk(int split) { return split * CHUNKS / SPLITS; }
inline int first_split() { return BLOCKS > 1 ? blockIdx.x * SPLITS / BLOCKS : 0; }
inline int end_split() {
  return BLOCKS == SPLITS ? first_split() + 1
         : BLOCKS > 1     ? (blockIdx.x + 1) * SPLITS / BLOCKS
                          : SPLITS;
}

// The 64 rows that one of the block's two warpgroups multiplies. In a gated matmul one takes the
// gate and the other the up. Otherwise the matrices lie one after another.
struct Panel {
  int matrix, index;

  explicit Panel(int group) {
    const int tile = blockIdx.z;
    matrix = Epilogue::GATED
                 ? group
                 : (MATRICES > 1 && tile >= BEGIN_1) + (MATRICES > 2 && tile >= BEGIN_2) +
                       (MATRICES > 3 && tile >= BEGIN_3);
    index =
        Epilogue::GATED ? tile : 2 * (tile - pick(matrix, 0, BEGIN_1, BEGIN_2, BEGIN_3)) + group;
  }
  const u8* piece(const Matrices& matrices, int chunk) const {
    return find_piece(matrices, matrix, u64(index) * CHUNKS + chunk);
  }
};

// One thread runs this loop once a chunk, so it is kept to a few instructions.
inline void produce(Shared& shared, const half* input, Matrices matrices) {
  const int begin = first_chunk(first_split()), chunks = first_chunk(end_split()) - begin;
  const int bytes[] = {piece_bytes(Panel(0).matrix), piece_bytes(Panel(1).matrix)};
  const u8* weights[] = {Panel(0).piece(matrices, begin), Panel(1).piece(matrices, begin)};
  input += tiled(first_row(), begin * CHUNK);
  auto copy_weights = [&](int stage) {
    begin_copies(shared.full[stage], INPUT_BYTES + bytes[0] + bytes[1]);
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      copy<(TOKENS < 128)>(shared.stages.weights[stage][group], weights[group], bytes[group],
                           shared.full[stage]);
      weights[group] += bytes[group];
    }
  };
  auto copy_input = [&](int stage) {
    copy<false>(shared.stages.inputs[stage], input, INPUT_BYTES, shared.full[stage]);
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
  stop_copying();
}

// Leaves this block's splits in `partials`, or if it has them all, their total in
// shared.totals.
template <class Format>
void consume(Shared& shared, const Partials& partials, int tokens) {
  Reader at;
  float total[SUMS] = {};
#pragma unroll 1
  for (int split = first_split(); split < end_split(); ++split) {
    float sums[SUMS] = {};
    multiply<Format>(shared, at, first_chunk(split + 1) - first_chunk(split), sums);
    float* corner = partials.at(first_row() + token_of(0), split, output_of(0));
#pragma unroll
    for (int i = 0; i < SUMS; ++i) {
      if constexpr (BLOCKS == 1) total[i] = SPLITS == 1 ? sums[i] : total[i] + sums[i];
      else if (token_of(i) < tokens)
        corner[(token_of(i) - token_of(0)) * SPLITS * TILES * 128 + output_of(i) - output_of(0)] =
            sums[i];
    }
  }
  if constexpr (BLOCKS == 1) {
    sync_threads<CONSUMERS>();  // the totals overwrite the ring
#pragma unroll
    for (int i = 0; i < SUMS; ++i) shared.totals[token_of(i)][output_of(i)] = total[i];
  }
}

// After the consumers come a warp that describes the rows, and then the producers.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    matmul(const Step* step, const half* input, Matrices matrices, u32* counters, Partials partials,
           Epilogue epilogue) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int tokens = min(TOKENS, Epilogue::rows(step) - first_row());
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(COPIERS);
    shared.empty[threadIdx.x].init(CONSUMERS);
    if (threadIdx.x == 0) shared.described.init(32);
    publish_shared();
  }
  __syncthreads();
  if (tokens <= 0) return wait_for_previous_kernel();  // so that this kernel cannot end before it

  // A wide tile needs the registers that the other warps can spare.
  constexpr bool TRADE_REGISTERS = USE_WGMMA && TOKENS == 128;
  if (const int role = uniform_warp() - WARPS; role >= 0) {
    if constexpr (TRADE_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (role == 0) {
      wait_for_previous_kernel();
      for (int i = lane(); !COMBINE && i < tokens; i += 32)
        shared.rows[i] = epilogue.describe(step, first_row() + i);
      shared.described.arrive();
    } else if (role <= ceil_div(COPIERS, 32) && is_copier()) {
      produce(shared, input, matrices);
    }
  } else {
    if constexpr (TRADE_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    wait_for_previous_kernel();
    with_format(Panel(uniform_warp() / 4).matrix,
                [&]<class Format>(Format) { consume<Format>(shared, partials, tokens); });

    if constexpr (!COMBINE) {
      shared.described.wait(0);
      auto ready = [&] {
        return BLOCKS == 1 ? sync_threads<CONSUMERS>(true)
                           : last_to_arrive<CONSUMERS>(
                                 counters + blockIdx.z * gridDim.y + blockIdx.y, BLOCKS);
      };
      auto total = [&](int i) {
        return BLOCKS == 1 ? *reinterpret_cast<float4*>(&shared.totals[i][4 * lane()])
                           : partials.total(first_row() + i);
      };
      constexpr int ROUNDS = TOKENS / WARPS;
      finish<ROUNDS, (ROUNDS > 1 ? 2 : 1)>(
          epilogue, first_row(), tokens, [&](int i) { return shared.rows[i]; }, ready, total);
    }
  }
}
