// A ring of stages in shared memory, filled by producer threads and drained by consumer warps.
// On Hopper one thread drives the copy engine. Elsewhere three warps use cp.async.
#pragma once
#include "common.cuh"

struct Barrier {
  u64 state;

  void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  void arrive() {
    asm volatile("{.reg .b64 s; mbarrier.arrive.shared.b64 s, [%0];}" ::"r"(shared_address(this))
                 : "memory");
  }
  // Arrives once this thread's cp.async copies so far have landed.
  void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  void wait(int parity) {
#if __CUDA_ARCH__ >= 900
#define MBARRIER_POLL "mbarrier.try_wait"
#else
#define MBARRIER_POLL "mbarrier.test_wait"
#endif
    asm volatile(
        "{.reg .pred done; again: " MBARRIER_POLL
        ".parity.shared.b64 done, [%0], %1; @!done bra again;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
  // For a long wait, whose polling would slow other warps.
  void doze(int parity) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1;"
        "@!done nanosleep.u32 500; @!done bra again;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// A place in the ring.
template <int LENGTH>
struct Cursor {
  int stage = 0, parity = 0;
  void advance() {
    if (++stage == LENGTH) stage = 0, parity ^= 1;
  }
};

// A producer fills a stage with begin_copies, copy for each piece, and end_copies.
#if HOPPER
constexpr int COPIERS = 1;

// Chosen with elect, so the compiler knows that one thread runs and uses uniform registers.
inline bool is_copier() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}
inline void begin_copies(Barrier& full, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&full)),
               "r"(bytes)
               : "memory");
}
// What is READ_ONCE leaves L2 first, which keeps activations and code there.
template <bool READ_ONCE>
void copy(void* to, const void* from, int bytes, Barrier& full) {
  constexpr u64 POLICY =
      READ_ONCE ? 0x12f0000000000000 : 0x1000000000000000;  // evict first; normal
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&full)), "l"(POLICY)
      : "memory");
}
// Into L2.
inline void prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}
inline void end_copies(Barrier&) {}
inline void stop_copying() {}
#else
constexpr int COPIERS = 96;

inline bool is_copier() { return true; }
inline void begin_copies(Barrier&, int) {}
template <bool>
void copy(void* to, const void* from, int bytes, Barrier&) {
  for (int at = threadIdx.x % COPIERS * 16; at < bytes; at += COPIERS * 16)
    copy_16_async(shared_address(to) + at, static_cast<const u8*>(from) + at);
}
inline void end_copies(Barrier& full) { full.arrive_after_copies(); }
inline void stop_copying() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif
