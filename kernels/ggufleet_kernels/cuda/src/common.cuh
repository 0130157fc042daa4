// Types and single instructions that every kernel uses. No CUDA header is included, so NVRTC is
// the only part of the toolkit that has to be installed.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using half = u16;
using half2 = u32;  // the first of the pair is the low 16 bits

#define INFINITY __int_as_float(0x7f800000)
constexpr u32 ALL_LANES = ~0u;
constexpr float LOG2_E = 1.44269504f;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

inline int lane() { return threadIdx.x % 32; }
inline int warp() { return threadIdx.x / 32; }
// The shuffle, which every lane must reach, shows the compiler that branches on it keep a warp
// whole.
inline int uniform_warp() { return __shfl_sync(ALL_LANES, warp(), 0); }
inline u32 shared_address(const void* p) { return __cvta_generic_to_shared(p); }

inline half2 to_half2(float low, float high) {
  half2 h;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(h) : "f"(high), "f"(low));
  return h;
}
inline uint2 to_half4(float4 v) { return {to_half2(v.x, v.y), to_half2(v.z, v.w)}; }
inline float2 to_float2(half2 h) {
  float2 f;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(f.x), "=f"(f.y)
      : "r"(h));
  return f;
}
inline float4 to_float4(uint2 h) {
  const float2 low = to_float2(h.x), high = to_float2(h.y);
  return {low.x, low.y, high.x, high.y};
}
// One half of a pair, twice. This costs nothing: half2 instructions can select their operands so.
inline half2 twice(half2 h, bool high) {
  half2 r;
  if (high) asm("{.reg .f16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b};}" : "=r"(r) : "r"(h));
  else asm("{.reg .f16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a};}" : "=r"(r) : "r"(h));
  return r;
}
inline half2 hsub(half2 a, half2 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
inline half2 hmul(half2 a, half2 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
inline half2 hfma(half2 a, half2 b, half2 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
// 1024 + n is exact in fp16 and has n as its low bits, so integers convert with no cvt.
constexpr half2 FP16_1024 = 0x64006400;
inline half2 biased_bytes(u32 word, int low, int high) {
  return __byte_perm(word, FP16_1024, 0x5050 | low | high << 8);
}
inline half2 two_bytes(u32 word, int low, int high, int zero) {
  return hsub(biased_bytes(word, low, high), FP16_1024 + zero * 0x10001);
}
// (a & mask) | b. Left to itself the compiler spends two instructions when both are constants.
inline u32 and_or(u32 a, u32 mask, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}
inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
inline float fast_inverse_root(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
inline float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
inline float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
inline float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
inline float4 fma(float4 a, float4 b, float4 c) {
  return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w)};
}
inline float sum(float4 v) { return (v.x + v.y) + (v.z + v.w); }

// Loads data that no kernel of the step writes, such as weights.
template <class T>
T load_constant(const void* p) {
  return __ldg(static_cast<const T*>(p));
}
// Loads data that another block wrote. Kernels overlap, so this multiprocessor's L1 may be stale.
template <class T>
T load_fresh(const void* p) {
  return __ldcg(static_cast<const T*>(p));
}
template <class T>
T load(const void* p) {
  return *static_cast<const T*>(p);
}
template <class T>
void store(void* p, T value) {
  *static_cast<T*>(p) = value;
}

// A butterfly over groups of LANES lanes, which leaves every lane with the same bits.
template <int LANES = 32, class T, class Op>
T warp_reduce(T value, Op op) {
#pragma unroll
  for (int step = LANES / 2; step; step /= 2)
    value = op(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}
struct Add {
  template <class T>
  T operator()(T a, T b) const {
    return a + b;
  }
};
struct Max {
  template <class T>
  T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Reduces over a block of COUNT threads, a power of two. Every thread gets the result.
template <int COUNT = 1024, class T, class Op>
T block_reduce(T value, Op op) {
  __shared__ T of_warp[COUNT / 32];
  value = warp_reduce(value, op);
  __syncthreads();
  if (lane() == 0) of_warp[warp()] = value;
  __syncthreads();
  return warp_reduce<COUNT / 32>(of_warp[lane() % (COUNT / 32)], op);
}

// A barrier among the block's first COUNT threads that also tells them if any raised `flag`.
template <int COUNT>
bool sync_threads(bool flag = false) {
  u32 any;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, 1, %2, p; selp.u32 %0, 1, 0, p;}"
      : "=r"(any)
      : "r"(u32(flag)), "n"(COUNT)
      : "memory");
  return any;
}

// True in the last of `blocks` blocks to call it, which then sees all that the others stored.
// Partial results are combined this way, in a fixed order, rather than with float atomics.
template <int COUNT>
bool last_to_arrive(u32* counter, int blocks) {
  sync_threads<COUNT>();
  u32 earlier = ~0u;
  if (threadIdx.x == 0)  // wraps to 0, ready for the next launch
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(blocks - 1)
                 : "memory");
  return sync_threads<COUNT>(earlier == blocks - 1);
}

// From sm_90 on, a kernel starts while the one before it still runs. It may read weights and the
// step at once, but nothing else, and it may write nothing, until wait_for_previous_kernel().
inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// On Hopper, shows this thread's writes to shared memory to the copy engine and to wgmma.
inline void publish_shared() {
#if HOPPER || USE_WGMMA
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Copies 16 bytes to shared memory in the background, or writes zeros there if not `real`.
inline void copy_16_async(u32 to, const void* from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(real ? 16 : 0)
               : "memory");
}
