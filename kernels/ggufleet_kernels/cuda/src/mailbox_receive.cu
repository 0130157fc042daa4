// Fetches the sum of each row's routed experts from the host, and adds the shared expert's result.
// The latency of the bus bounds it.
//
// Defines: SHARED, SHARED_ROUTER (whether the shared expert has one), EXPERTS, LOGITS, and those of
// mailbox.cuh and activations.cuh
#include "gating.cuh"
#include "mailbox.cuh"
#include "rows.cuh"
#include "step.cuh"

// The last layer's results were at the same address, so no cache may answer.
inline float4 load_from_host(const float* p) {
  float4 v;
  asm volatile("ld.relaxed.sys.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "l"(p)
               : "memory");
  return v;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    mailbox_receive(const Step* step, const float* host_results, const float* shared,
                    const float* logits, float* out) {
  const u64 row = blockIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (row >= step->rows) return;

  const float weight =
      SHARED_ROUTER ? sigmoid(load_fresh<float>(logits + row * LOGITS + round_up(EXPERTS, 128)))
                    : 1;
  (SHARED ? Row(shared) : Row()).each([&](float4 own, int column) {
    float4 v = {};
    if (column < WIDTH)
      v = load_from_host(host_results + row * host_row(WIDTH) + column) + own * weight;
    // Padding stays zero, even in a row that is not finite.
    auto real = [&](int i, float value) { return column + i < WIDTH ? value : 0; };
    store(out + row * WIDTH_TILES * 128 + column,
          float4{v.x, real(1, v.y), real(2, v.z), real(3, v.w)});
  });
}
