// Hopper's clusters: neighbouring blocks that fill their rings together, with one read of L2.
//
// Defines: CLUSTER (its blocks)
#pragma once
#include "pipeline.cuh"

inline int cluster_rank() { return blockIdx.x % CLUSTER; }

inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}
// Every thread calls this between making its block's barriers and using any block's.
inline void enter_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  sync_cluster();
}
// And this last, so that a block outlasts its neighbour's copies to it and arrivals at it.
inline void leave_cluster() {
  __syncwarp();
  if constexpr (CLUSTER > 1) sync_cluster();
}

// Arrives once for this warp at every block's copy of one of some barriers.
struct ClusterArrival {
  u32 barriers;
  int arrives = lane() < CLUSTER;

  explicit ClusterArrival(Barrier* first) {
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;"
                 : "=r"(barriers)
                 : "r"(shared_address(first)), "r"(lane() % CLUSTER));
  }
  void arrive(int index, bool really = true) const {
    __syncwarp();
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::
            "r"(barriers + index * 8),
        "r"(int(arrives && really))
        : "memory");
  }
};

// Copies this block's share of `bytes` to every block. Each one's `full` counts all the shares.
inline void multicast(void* to, const void* from, int bytes, Barrier& full) {
  if constexpr (CLUSTER == 1) return copy<false>(to, from, bytes, full);
  const int share = bytes / CLUSTER, at = cluster_rank() * share;
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(to) + at),
      "l"(static_cast<const u8*>(from) + at), "r"(share), "r"(shared_address(&full)),
      "h"(u16((1 << CLUSTER) - 1))
      : "memory");
}
