// Hopper's clusters: neighbouring blocks that fill their rings together, with one read of L2.
//
// Defines: CLUSTER (its blocks: 1 or 2)
#pragma once
#include "pipeline.cuh"

static_assert(CLUSTER <= 2);

inline int cluster_rank() { return blockIdx.x % CLUSTER; }

// A barrier among the cluster's threads. It orders no loads or stores.
inline void sync_cluster() {
  __syncwarp();
  if constexpr (CLUSTER > 1)
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
// Every thread calls this between making its block's barriers and using any block's.
inline void enter_cluster() {
  if constexpr (CLUSTER > 1) asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  sync_cluster();
}
// And this last, so that a block outlasts its neighbour's copies to it.
inline void leave_cluster() { sync_cluster(); }

// A warp calls this once it is done with a stage. Every lane arrives in its own block, which
// racecheck can follow. One arrives in the neighbour, whose copies to here only wgmma reads.
//
// Unless `now`, it does nothing, and with no branch. A spare barrier that nobody waits for cannot
// stand in for that: the blocks' arrivals would get into different phases, and the launch fails
// when a warp's 32 find fewer to go.
inline void release_stage(Barrier& empty, bool now = true) {
  asm volatile(
      "{.reg .pred now; setp.ne.u32 now, %1, 0; @now mbarrier.arrive.shared.b64 _, [%0];}" ::"r"(
          shared_address(&empty)),
      "r"(u32(now))
      : "memory");
  if constexpr (CLUSTER > 1)
    asm volatile(
        "{.reg .pred now; .reg .b32 there; setp.ne.u32 now, %2, 0;"
        "mapa.shared::cluster.u32 there, %0, %1;"
        "@now mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(shared_address(&empty)),
        "r"(cluster_rank() ^ 1), "r"(u32(now && lane() == 0))
        : "memory");
}
constexpr int RELEASES_OF_A_WARP = 32 + CLUSTER - 1;

// Copies to the same place in every block, and counts the bytes on each one's `full`.
inline void broadcast(void* to, const void* from, int bytes, Barrier& full) {
  if constexpr (CLUSTER == 1) return copy<false>(to, from, bytes, full);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&full)), "h"(u16((1 << CLUSTER) - 1))
      : "memory");
}
// The same for this block's share of `bytes`.
inline void multicast(u8* to, const void* from, int bytes, Barrier& full) {
  const int share = bytes / CLUSTER, at = cluster_rank() * share;
  broadcast(to + at, static_cast<const u8*>(from) + at, share, full);
}
