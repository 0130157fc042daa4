// Which weights a tile of a dense matmul is made from.
//
// Defines: MATRICES (up to four that share the input), BEGIN_1..3 (their first tiles), CHUNKS,
// SPLITS, and those of multiply.cuh and finish.cuh
#pragma once
#include "finish.cuh"
#include "multiply.cuh"

inline int first_chunk(int split) { return split * CHUNKS / SPLITS; }

// The 64 rows that one of the block's two warpgroups multiplies. In a gated matmul one takes the
// gate and the other the up. Otherwise the matrices lie one after another.
struct Panel {
  int matrix, index;

  Panel(int tile, int group) {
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

// A producer's place in a tile's weights.
struct WeightStream {
  const u8* from[2];
  int bytes[2];

  WeightStream(const Matrices& matrices, int tile, int chunk) {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const Panel panel(tile, group);
      from[group] = panel.piece(matrices, chunk), bytes[group] = piece_bytes(panel.matrix);
    }
  }
#if HOPPER
  // Brings into L2 the chunk that is `ahead` of the next.
  void prefetch_chunk(int ahead) const {
#pragma unroll
    for (int group = 0; group < 2; ++group)
      prefetch(from[group] + ahead * bytes[group], bytes[group]);
  }
#endif
  // Begins to fill a stage, whose `input_bytes` must follow.
  template <bool ONCE>
  void copy_next(u8 (&to)[2][LARGEST_PIECE], int input_bytes, Barrier& full) {
    begin_copies(full, input_bytes + bytes[0] + bytes[1]);
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      copy<ONCE>(to[group], from[group], bytes[group], full);
      from[group] += bytes[group];
    }
  }
};
