// Posts each row's normed input and router logits to the host, and then asks for its experts.
// The latency of the bus bounds it.
//
// Defines: EPSILON, EXPERTS, LOGITS (floats in a row of the router's), and those of mailbox.cuh and
// activations.cuh
#include "mailbox.cuh"
#include "rows.cuh"
#include "step.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    mailbox_send(const Step* step, const half* gained, const RowStats* stats, const float* logits,
                 u32* counter, u32* asked, Signals* signals, float* host_inputs,
                 float* host_logits) {
  const int row = blockIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (row >= step->rows) return;

  const float factor = stats[row].norm_factor(EPSILON);
  for (int column = 4 * threadIdx.x; column < host_row(WIDTH); column += 4 * THREADS)
    store(host_inputs + u64(row) * host_row(WIDTH) + column,
          to_float4(load_fresh<uint2>(gained + tiled(row, column))) * factor);
  for (int column = 4 * threadIdx.x; column < host_row(EXPERTS); column += 4 * THREADS)
    store(host_logits + u64(row) * host_row(EXPERTS) + column,
          load_fresh<float4>(logits + u64(row) * LOGITS + column));

  // A release is cumulative: the host sees with it all that the blocks stored before they arrived.
  if (!last_to_arrive<THREADS>(counter, step->rows) || threadIdx.x) return;
  const u32 count = *asked = load_fresh<u32>(asked) + 1;
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(&signals->asked), "r"(count) : "memory");
}
