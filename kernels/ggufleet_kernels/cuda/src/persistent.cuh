// What matmul_persistent.cu and matmul_wide.cu share. Eight consumer warps multiply, and a third
// warpgroup has the producer and the finishers, which run the epilogue while the consumers go on.
//
// Defines: ONE_ROW_TILE (so that weights are read once), and those of schedule.cuh
#pragma once
#include "handover.cuh"
#include "schedule.cuh"

constexpr int FINISHERS = 3;  // warps

// The finishers have barrier 1.
inline void sync_consumers() { asm volatile("bar.sync 2, %0;" ::"n"(CONSUMERS) : "memory"); }

// Left alone, the two warpgroups come to the end of their sums together, and the tensor cores idle
// while both deal with them. So shortly before, the second gives way until the first has got there.
inline void give_way(bool now) {
  asm volatile("{.reg .pred now; setp.ne.u32 now, %0, 0; @now bar.sync 3, %1;}" ::"r"(u32(now)),
               "n"(CONSUMERS)
               : "memory");
}
inline void wave_on() { asm volatile("bar.arrive 3, %0;" ::"n"(CONSUMERS) : "memory"); }

// In a cluster ptxas would work out the block's address again for every chunk.
template <class Shared>
Shared& in_register(Shared& shared) {
  return *static_cast<Shared*>(
      __cvta_shared_to_generic(__shfl_sync(ALL_LANES, shared_address(&shared), 0)));
}

// What a warp multiplies by: a strip of its warpgroup's panel.
template <class Format>
struct OwnStrip : Strip<Format> {
  static_assert(Format::LOW < 16,
                "wgmma would read the registers that the next chunk is loaded to");

  void load(const u8* stage) {
    Strip<Format>::load(stage + warp() / 4 * LARGEST_PIECE + warp() % 4 * Strip<Format>::BYTES);
  }
};

// Keeps the unpacking of a fragment ahead of the fences and waits that follow.
inline void pin(uint4& a) { asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)); }

// The producer ends with this, as the neighbour's arrivals must land before this block ends.
inline void await_releases(auto& shared, Cursor<STAGES> at) {
#pragma unroll 1
  for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, at.advance())
    shared.empty[at.stage].wait(at.parity ^ 1);
}

// The sums of a tile that changes hands go from each thread to its like in the next cluster.
inline float* place_of(float* handed, int block, int i) {
  return handed + (block * CONSUMERS * SUMS + threadIdx.x * 4) + i * CONSUMERS;
}
inline void leave_sums(float* handed, const float (&total)[SUMS]) {
#pragma unroll
  for (int i = 0; i < SUMS; i += 4)
    post_sums(place_of(handed, blockIdx.x, i),
              float4{total[i], total[i + 1], total[i + 2], total[i + 3]});
}
// Calls f(i, sum) for each, BATCH at a time.
template <int BATCH>
void take_sums(float* handed, auto f) {
#pragma unroll
  for (int first = 0; first < SUMS; first += BATCH) {
    Expected<BATCH / 4, 4 * CONSUMERS> expected{place_of(handed, blockIdx.x - CLUSTER, first)};
    expected.look();
    expected.take([&](int j, float4 v) {
      const int i = first + 4 * j;
      f(i, v.x), f(i + 1, v.y), f(i + 2, v.z), f(i + 3, v.w);
    });
  }
}

// For the finishers together.
inline void describe_rows(RowInfo* rows, const Step* step, const Epilogue& epilogue,
                          const Item& item, int finisher) {
  sync_threads<32 * FINISHERS>();  // the last tile's have been read
#pragma unroll 1
  for (int i = 32 * finisher + lane(); i < item.tokens; i += 32 * FINISHERS)
    rows[i] = epilogue.describe(step, item.first_row + i);
}

using TotalRow = float[128 + 4];  // padded against bank conflicts

// As `finish`, from shared memory.
template <int ROUNDS, int BATCH, int APART>
void finish_rows(const RowInfo* rows, const TotalRow* totals, const Epilogue& epilogue, Item item,
                 int own, auto ready) {
  finish<ROUNDS, BATCH, APART>(
      epilogue, item.tile, item.first_row, item.tokens, own, [&](int i) { return rows[i]; }, ready,
      [&](int i) { return load<float4>(&totals[i][4 * lane()]); });
}

// Nothing is left to overlap with a block's last tile, and eight warps are quicker than three.
template <int ROWS>
void finish_last(const RowInfo* rows, const TotalRow* totals, const Epilogue& epilogue, Item item,
                 auto ready) {
  const int own = uniform_warp();
  __builtin_assume(own >= 0 && own < WARPS);
  // Where the compiler knows that the tile is full, no branch keeps its rows from overlapping.
  const Item full{item.tile, item.first_row, ROWS};
  if (!ONE_ROW_TILE && item.tokens == ROWS)
    finish_rows<ROWS / WARPS, 4, WARPS>(rows, totals, epilogue, full, own, ready);
  else finish_rows<ROWS / WARPS, 2, WARPS>(rows, totals, epilogue, item, own, ready);
}
