// Hopper's warpgroup tensor-core instructions. For one order of K they give the same bits as mma.
#pragma once
#include "common.cuh"

// An operand in shared memory, made of 8 x 8 blocks of 128 bytes, with the given distances
// between blocks along K and along N (or M). Adding 1 to a descriptor moves it on by 16 bytes.
inline u64 operand(u32 address, u64 k_bytes, u64 n_bytes) {
  return address >> 4 & 0x3fff | k_bytes >> 4 << 16 | n_bytes >> 4 << 32;
}
// Volatile, or the compiler works out every descriptor ahead of a loop and runs out of registers.
inline u64 advanced(u64 operand, u32 bytes) {
  u32 low = operand;
  asm volatile("add.u32 %0, %0, %1;" : "+r"(low) : "r"(bytes / 16));
  return operand >> 32 << 32 | low;
}
// As an addition, but with no carry to work out.
inline u64 moved(u64 operand, u32 bytes) { return operand >> 32 << 32 | u32(operand) + bytes / 16; }
// One that lies as `tiled` in activations.cuh puts it.
inline u64 swizzled_operand(u32 address, u64 n_bytes) {
  return operand(address, 16, n_bytes) | 1ull << 62;
}

inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving uses of accumulators across a wait.
template <int N>
void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

#define NAMES_4 "%0, %1, %2, %3"
#define NAMES_8 NAMES_4 ", %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 \
  NAMES_16       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64                                                                      \
  NAMES_32                                                                            \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47," \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128                                                                        \
  NAMES_64                                                                               \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79,"    \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96," \
  "%97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110,"     \
  "%111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124,"  \
  "%125, %126, %127"
#define OPERANDS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define OPERANDS_8(i) OPERANDS_4(i), OPERANDS_4(i + 4)
#define OPERANDS_16(i) OPERANDS_8(i), OPERANDS_8(i + 8)
#define OPERANDS_32(i) OPERANDS_16(i), OPERANDS_16(i + 16)
#define OPERANDS_64(i) OPERANDS_32(i), OPERANDS_32(i + 32)
#define OPERANDS_128(i) OPERANDS_64(i), OPERANDS_64(i + 64)
#define WGMMA(n, count, add_at, inputs, ...)                                            \
  asm volatile("{.reg .pred add; setp.ne.u32 add, " add_at                              \
               ", 0;"                                                                   \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" NAMES_##count \
               "}, " inputs "}"                                                         \
               : OPERANDS_##count(0)                                                    \
               : __VA_ARGS__, "r"(u32(add)))
#define A_AND_B "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int(N_FIRST))

// Starts d (64 x N) += a (64 x 16) b (16 x N), or without `add` d = a b. Each warp holds 16 rows of
// a and d, laid out as for mma. Neighbours in b's memory are neighbours along K, or with N_FIRST
// along N.
template <int N, bool N_FIRST = false>
void wgmma(float (&d)[N / 2], uint4 a, u64 b, bool add = true) {
  if constexpr (N == 16) WGMMA(16, 8, "%14", "{%8, %9, %10, %11}, %12, add, 1, 1, %13;", A_AND_B);
  if constexpr (N == 32)
    WGMMA(32, 16, "%22", "{%16, %17, %18, %19}, %20, add, 1, 1, %21;", A_AND_B);
  if constexpr (N == 64)
    WGMMA(64, 32, "%38", "{%32, %33, %34, %35}, %36, add, 1, 1, %37;", A_AND_B);
  if constexpr (N == 128)
    WGMMA(128, 64, "%70", "{%64, %65, %66, %67}, %68, add, 1, 1, %69;", A_AND_B);
  if constexpr (N == 256)
    WGMMA(256, 128, "%134", "{%128, %129, %130, %131}, %132, add, 1, 1, %133;", A_AND_B);
}
// The same with a in shared memory too.
template <int N>
void wgmma(float (&d)[N / 2], u64 a, u64 b, bool add = true) {
  static_assert(N == 64);
  WGMMA(64, 32, "%34", "%32, %33, add, 1, 1, 0, 0;", "l"(a), "l"(b));
}
