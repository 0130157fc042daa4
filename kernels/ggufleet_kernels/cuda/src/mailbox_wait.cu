// One thread that waits until the host has answered mailbox_send.cu.
//
// Defines: those of mailbox.cuh
#include "mailbox.cuh"
#include "step.cuh"

// A host that never answers fails the step, and does not hold the GPU for good.
constexpr u64 PATIENCE_NANOSECONDS = 120'000'000'000;

inline u32 read(const u32& signal) {
  u32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(&signal) : "memory");
  return value;
}

inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void mailbox_wait(const Step*, const u32* asked, const Signals* signals) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const u32 count = load_fresh<u32>(asked);
  const u64 began = nanoseconds();
  for (u32 looks = 1; read(signals->answered) != count; ++looks) {
    if (looks % 1024) continue;
    if (read(signals->abandoned)) return;
    if (nanoseconds() - began > PATIENCE_NANOSECONDS) __trap();
  }
}
