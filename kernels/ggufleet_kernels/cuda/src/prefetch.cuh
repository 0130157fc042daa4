// Brings weights and cached keys into L2 while memory would be idle, by a table from
// prefetching.py.
//
// Defines: PREFETCHES (pieces in the table), BLOCKS, and those of panel.cuh
#pragma once
#include "panel.cuh"

enum Moment { STARTED, WAITED, LOADED };

// One chunk of a panel, or a KV head's keys and values in one page.
struct Piece {
  static constexpr u32 CACHE = 8;
  u32 matrix;  // this launch's four, then the next matmul's, and then CACHE
  u32 index, bytes;
  u32 moment : 2, clocks : 30;  // when it is due
};

struct PrefetchTable {
  Matrices next;
  const Piece* pieces;  // or null
};

#ifdef EPILOGUE_QKV
// What this layer's attention will read, or null. The low half of `index` is a task and a KV head,
// and the high half counts that task's pages.
inline const void* find_keys(const Step* step, const Epilogue& epilogue, u32 index) {
  const int number = u16(index) / KV_HEADS, kv_head = u16(index) % KV_HEADS;
  if (number >= step->tasks(CACHE_GROUP)) return nullptr;
  const AttentionTask task = step->task(CACHE_GROUP, number);
  const int page = task.key_begin / PAGE_TOKENS + (index >> 16);
  if ((page + 1) * PAGE_TOKENS > min(task.key_end, task.position)) return nullptr;
  return find_page(epilogue.heads.cache, step->pages()[task.pages + page], kv_head);
}
#endif

// A warp of each block has one of these. Each lane takes at most one piece.
class Prefetcher {
  Piece own = {};
  const void* from;

 public:
  Prefetcher(const PrefetchTable& table, const Matrices& matrices, const Step* step,
             const Epilogue& epilogue) {
    const int index =
        ((lane() * gridDim.y + blockIdx.y) * TILES + blockIdx.z) * BLOCKS + blockIdx.x;
    if (table.pieces && index < PREFETCHES)
      own = __builtin_bit_cast(Piece, load_constant<uint4>(table.pieces + index));
    auto of = [&](const u8* const(&m)[4]) { return pick(own.matrix % 4, m[0], m[1], m[2], m[3]); };
    from =
        (own.matrix < 4 ? of(matrices.matrix) : of(table.next.matrix)) + u64(own.index) * own.bytes;
#if defined(EPILOGUE_QKV) && PREFETCHES && USE_WGMMA  // With fewer rows, weights keep memory busy.
    if (own.matrix == Piece::CACHE && !(from = find_keys(step, epilogue, own.index))) own.bytes = 0;
#endif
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
