// Brings weights into L2 while memory would be idle, by a table from prefetching.py.
//
// Defines: PREFETCHES (pieces in the table), BLOCKS, and those of panel.cuh
#pragma once
#include "panel.cuh"

enum Moment { STARTED, WAITED, LOADED };

// One chunk of a panel.
struct Piece {
  u32 matrix;  // this launch's four, and then the next matmul's
  u32 index, bytes;
  u32 moment : 2, clocks : 30;  // when it is due
};

struct PrefetchTable {
  Matrices next;
  const Piece* pieces;  // or null
};

// A warp of each block has one of these. Each lane takes at most one piece.
class Prefetcher {
  Piece own = {};
  const u8* from;

 public:
  Prefetcher(const PrefetchTable& table, const Matrices& matrices) {
    const int index = (lane() * TILES + blockIdx.z) * BLOCKS + blockIdx.x;
    if (table.pieces && index < PREFETCHES)
      own = __builtin_bit_cast(Piece, load_constant<uint4>(table.pieces + index));
    auto of = [&](const u8* const(&m)[4]) { return pick(own.matrix % 4, m[0], m[1], m[2], m[3]); };
    from =
        (own.matrix < 4 ? of(matrices.matrix) : of(table.next.matrix)) + u64(own.index) * own.bytes;
  }

  // Returns once the last piece that counts from this moment is on its way.
  void run(Moment moment) const {
#if PREFETCHES
    const u32 began = clock();
    for (bool pending = own.bytes && own.moment == moment;; __nanosleep(20)) {
      if (pending && u32(clock()) - began >= own.clocks) prefetch(from, own.bytes), pending = false;
      if (!__any_sync(ALL_LANES, pending)) return;
    }
#endif
  }
};
