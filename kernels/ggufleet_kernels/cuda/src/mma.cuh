// Warp-level tensor-core instructions, sm_80 and later.
#pragma once
#include "common.cuh"

// d (16 x 8) += a (16 x 16) b (16 x 8).
// Lane l holds d[l / 4 + {0, 0, 8, 8}][l % 4 * 2 + {0, 1, 0, 1}].
inline void mma(float* d, uint4 a, half2 b0, half2 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Loads four 8 x 8 fp16 matrices from shared memory. Lane l gives the address of row l % 8 of
// matrix l / 8.
inline uint4 load_matrices(u32 row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}
inline uint4 load_matrices_transposed(u32 row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}
