// Streams one KV head's pages through shared memory: a tile of keys, that tile's values, and so on.
// Each tile takes a slot for each slice, and each of the four warps copies one page of a slot.
//
// For many decoding rows on Hopper, the copy engine brings whole pages, and marks them to leave L2
// first. (cp.async takes such a policy too, but some versions of ptxas miscompile it.)
//
// Defines: SLOTS, HOPPER (to use the copy engine), and those of heads.cuh
#pragma once
#include "heads.cuh"
#include "pipeline.cuh"
#include "softmax.cuh"

static_assert(KEYS == 4 * PAGE_TOKENS);

constexpr int TILE_BYTES = KEYS / 8 * EIGHT_KEYS_BYTES;
// Quantized pages are copied as they are, and then widened into one tile at the front.
constexpr int SLOT_BYTES = 4 * sizeof(Page), RING_BYTES = KV_Q8 * TILE_BYTES + SLOTS * SLOT_BYTES;

// Tells when the copy engine has filled a slot. It outlives each task's Ring.
struct Arrivals {
  Barrier* full;
  u32 parities = 0;

  static Arrivals start() {
#if HOPPER
    __shared__ Barrier full[SLOTS];
    if (threadIdx.x < SLOTS) full[threadIdx.x].init(4), publish_shared();
    return {full};
#else
    return {};
#endif
  }
  void wait(int slot) {
    if (HOPPER) full[slot].wait(parities >> slot & 1), parities ^= 1 << slot;
  }
};

struct Ring {
  Arrivals& arrivals;
  u8* memory;
  const Page* cache;
  const int* pages;
  int kv_head, key_begin, key_end;
  int oldest;  // the first key in the window
  u32 fetched = 0, taken = 0;

  // For a row this far past `key_begin`, `start` reads only keys from earlier steps, even if the
  // row is the last of a run of drafts.
  static constexpr int KEYS_AHEAD = SLOTS / 2 * KEYS + MAX_DRAFTS;
  void start() {
#pragma unroll
    for (int i = 0; i < SLOTS - 1; ++i) fetch();
  }

  // The next tile's address. It holds until the next call.
  u32 take() {
    asm volatile("cp.async.wait_group %0;" ::"n"(SLOTS - 2) : "memory");
    arrivals.wait(taken % SLOTS);
#if KV_Q8
    __syncthreads();
    widen();
#endif
    publish_shared();
    __syncthreads();
    fetch();
    ++taken;
    return shared_address(KV_Q8 ? memory : slot(taken - 1));
  }

  int tile_key(u32 tile) const { return key_begin + tile / (2 * SLICES) * KEYS; }
  static u32 first_key() { return warp() * PAGE_TOKENS; }  // this warp's, in a tile
  u8* slot(u32 tile) const { return memory + KV_Q8 * TILE_BYTES + tile % SLOTS * SLOT_BYTES; }
  // Keys past the end become zeros: a NaN left by the page's last owner would survive the mask.
  // So do pages before the window.
  int real_keys(u32 tile) const {
    const int key = tile_key(tile) + first_key();
    return WINDOW && key + PAGE_TOKENS <= oldest ? 0 : key_end - key;
  }

  void fetch() {
    if (tile_key(fetched) < key_end) {
      const int real = real_keys(fetched), key = key_end - max(real, 1);
      const Page* page =
          find_page(cache, __ldg(pages + key / PAGE_TOKENS), kv_head) + fetched % (2 * SLICES);
      u8* to = slot(fetched) + warp() * sizeof(Page);
      const bool in_bulk = HOPPER && real >= (KV_Q8 ? 1 : PAGE_TOKENS);
#if HOPPER
      if (Barrier& full = arrivals.full[fetched % SLOTS]; is_copier()) {
        begin_copies(full, in_bulk * sizeof(Page));
        if (in_bulk) copy<true>(to, page, sizeof(Page), full);
      }
#endif
      if (!in_bulk)
#pragma unroll
        for (u32 i = 0; i < sizeof(Page); i += 32 * 16)
          if (const u32 at = i + lane() * 16; sizeof(Page) % 512 == 0 || at < sizeof(Page))
            copy_16_async(shared_address(to) + at, reinterpret_cast<const u8*>(page) + at,
                          KV_Q8 || int(at / EIGHT_KEYS_BYTES * 8 + lane() % 8) < real);
    }
    asm volatile("cp.async.commit_group;");
    ++fetched;
  }

#if KV_Q8
  void widen() const {
    const Page& page = reinterpret_cast<const Page*>(slot(taken))[warp()];
    const int key = lane() % 16;
#pragma unroll
    for (int i = 0; i < SLICE; i += 16) {
      const int element = i + lane() / 16 * 8;
      const uint2 codes = *reinterpret_cast<const uint2*>(&page.codes[key][element]);
      const half2 scale = key < real_keys(taken) ? page.scales[key][element / 32] * 0x10001u : 0;
      auto pair = [&](u32 word, int byte) {
        return hmul(two_bytes(word, byte, byte + 1, 128), scale);
      };
      store(memory + in_tile(first_key() + key, element),
            uint4{pair(codes.x, 0), pair(codes.x, 2), pair(codes.y, 0), pair(codes.y, 2)});
    }
  }
#endif
};
