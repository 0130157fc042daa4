// Attention for a decoding step with so few keys that latency bounds it. It makes the same
// additions as the rest of attention.cu, but takes a whole segment of keys at once.
//
// Keys and values from earlier steps reach shared memory while the kernel before still runs. Each
// of the four warps then scores and weighs one tile of keys, and last takes a quarter of the
// columns through every tile of values.
//
// Defines: SLOTS (tiles in shared memory), SHARED_BYTES, and those of attention_rows.cuh
#pragma once
#include "attention_rows.cuh"
#include "handover.cuh"
#include "mma.cuh"

namespace few {

constexpr int THREADS = 128, TILES = SEGMENT / KEYS, TILE_PAGES = KEYS / PAGE_TOKENS;
constexpr int LANE_ROWS = ceil_div(GROUP, 8), COLUMNS = HEAD_SIZE / 4;  // for a warp
// The first tiles of values have slots of their own. The others take those of keys once scored.
constexpr int EARLY_TILES = SLOTS - TILES;
static_assert(TILES == THREADS / 32 && EARLY_TILES > 0 && GROUP <= 16);
static_assert(!KV_Q8 && SLICES == 1 && HEAD_SIZE % 64 == 0);
static_assert(SLOTS * TILE_PAGES * sizeof(Page) <= SHARED_BYTES);

using Result = WeightedValues<LANE_ROWS, COLUMNS>;
enum Half { K, V };

// What a task has of one segment. Pages and tiles count from `first`.
struct Segment {
  u8* memory;
  int first, end, oldest, tiles;
  const Page* own_page;  // each lane looks up one

  Segment(u8* memory, const Page* cache, const int* pages, const Work& work, int first)
      : memory(memory),
        first(first),
        end(min(work.key_end, (first / SEGMENT + 1) * SEGMENT)),
        oldest(work.oldest()),
        tiles(ceil_div(end - first, KEYS)) {
    const int key = min(max(first + lane() * PAGE_TOKENS, oldest), end - 1);
    own_page = find_page(cache, __ldg(pages + key / PAGE_TOKENS), work.kv_head);
  }
  const u8* source(Half half, int page) const {
    return reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, u64(own_page + half), page));
  }
  u8* place(Half half, int page) const {
    const int moved = half == K ? 0 : page < EARLY_TILES * TILE_PAGES ? TILES : -EARLY_TILES;
    return memory + (page + moved * TILE_PAGES) * sizeof(Page);
  }
  u32 tile(Half half, int index) const { return shared_address(place(half, index * TILE_PAGES)); }

  // The block starts one group of copies. As in kv_ring.cuh, keys outside the task become zeros.
  void fetch(Half half, int from_page, int to_page) const {
#pragma unroll 1
    for (int page = from_page; page < to_page; ++page) {
      const int key = first + page * PAGE_TOKENS;
      const int real = WINDOW && key + PAGE_TOKENS <= oldest ? 0 : end - key;
      const u8* from = source(half, page);
#pragma unroll
      for (u32 i = 0; i < sizeof(Page); i += THREADS * 16) {
        const u32 at = i + threadIdx.x * 16;
        copy_16_async(shared_address(place(half, page)) + at, from + at,
                      int(at / EIGHT_KEYS_BYTES * 8 + lane() % 8) < real);
      }
    }
    asm volatile("cp.async.commit_group;");
  }
  // Into L2.
  void prefetch(Half half, int from_page, int to_page) const {
#pragma unroll 1
    for (int page = from_page + warp(); page < to_page; page += THREADS / 32) {
      const u8* from = source(half, page);
      for (u32 at = lane() * 128; at < sizeof(Page); at += 32 * 128)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(from + at));
    }
  }
};

// For all but the last PENDING groups of copies.
template <int PENDING>
void wait_for_pages() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  __syncthreads();
}

using Peaks = float[TILES][LANE_ROWS][8];
// What the warp that weighed a tile leaves for each lane of the others.
struct Weighed {
  uint4 weights[KEYS / 16][32];
  float sums[LANE_ROWS][32];
};
static_assert(TILES * sizeof(Weighed) <= EARLY_TILES * TILE_PAGES * sizeof(Page));

inline void score(Scores& scores, const TokenQueries<LANE_ROWS>& q, u32 keys) {
  keys += in_tile(lane() % 8 + lane() / 16 * 8, lane() & 8);
#pragma unroll
  for (int step = 0; step < HEAD_SIZE / 16; ++step)
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
      const uint4 k = load_matrices(keys + in_tile(key, step * 16));
      mma(scores + key / 2, q.fragments[step], k.x, k.y);
      mma(scores + key / 2 + 4, q.fragments[step], k.z, k.w);
    }
}

// Under the peak that an online softmax would have reached by this tile.
inline void weigh(Weighed& out, Scores& scores, const Peaks& peaks, int tile) {
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) {
    Softmax softmax;
#pragma unroll
    for (int t = 0; t < TILES; ++t) softmax.raise(t <= tile ? peaks[t][r][lane() / 4] : -INFINITY);
    softmax.sum = 0;
    softmax.weigh(scores, r);
    out.sums[r][lane()] = softmax.sum;
  }
  Weights weights;
  to_weights<LANE_ROWS>(scores, weights);
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step) out.weights[step][lane()] = weights[step];
}

inline void accumulate(Result& result, const Weighed& weighed, const float (&peaks)[LANE_ROWS][8],
                       u32 values) {
  values += in_tile(lane() % 16, warp() * COLUMNS + lane() / 16 * 8);
  Weights weights;
  uint4 v[KEYS / 16][COLUMNS / 16];
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step) {
    weights[step] = weighed.weights[step][lane()];
#pragma unroll
    for (int i = 0; i < COLUMNS / 16; ++i)
      v[step][i] = load_matrices_transposed(values + in_tile(step * 16, i * 16));
  }
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) {
    result.scale(r, result.softmax[r].raise(peaks[r][lane() / 4]));
    result.softmax[r].sum += weighed.sums[r][lane()];
  }
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step)
#pragma unroll
    for (int i = 0; i < COLUMNS / 16; ++i) {
      mma(result.values + 8 * i, weights[step], v[step][i].x, v[step][i].y);
      mma(result.values + 8 * i + 4, weights[step], v[step][i].z, v[step][i].w);
    }
}

// `meanwhile` runs while this step's keys are on their way.
inline Result attend(const Segment& segment, const Work& work, const half* queries,
                     auto meanwhile) {
  const int pages = segment.tiles * TILE_PAGES, early = min(pages, EARLY_TILES * TILE_PAGES);
  // These are from earlier steps, even if the row is the last of a run of drafts.
  const int old = min(max(work.position - MAX_DRAFTS - segment.first, 0) / PAGE_TOKENS, pages);
  segment.fetch(K, 0, old);
  segment.fetch(V, 0, min(old, early));
  segment.prefetch(V, early, old);
  wait_for_previous_kernel();
  const TokenQueries<LANE_ROWS> q(queries, work);
  segment.fetch(K, old, pages);
  segment.fetch(V, old, early);
  meanwhile();
  wait_for_pages<1>();

  __shared__ Peaks peaks;
  const int tile = uniform_warp(), key = segment.first + tile * KEYS;
  Scores scores = {};
  if (tile < segment.tiles) {
    score(scores, q, segment.tile(K, tile));
    if (work.needs_mask(key)) mask(scores, key, {work.position, work.position});
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const float peak = warp_reduce<4>(lane_peak(scores, r), Max());
      if (lane() % 4 == 0) peaks[tile][r][lane() / 4] = peak;
    }
  }
  __syncthreads();
  segment.fetch(V, early, pages);
  // No values take the last slots of keys.
  auto weighed = reinterpret_cast<Weighed*>(segment.place(K, TILES * TILE_PAGES)) - TILES;
  if (tile < segment.tiles) weigh(weighed[tile], scores, peaks, tile);
  wait_for_pages<1>();

  Result result;
#pragma unroll
  for (int t = 0; t < TILES; ++t) {
    if (t >= segment.tiles) break;
    if (t == EARLY_TILES) wait_for_pages<0>();
    accumulate(result, weighed[t], peaks[t], segment.tile(V, t));
  }
  return result;
}

// Here the parts of split-KV are handed over as handover.cuh says, which spares a fence and a trip
// to L2.
struct AttendedFew : Attended {
  // With split-KV, whether this block is the last of its rows' to ask, as thread 0's result. That
  // one merges the parts. It may wait for them, since all the others are running and wait for none.
  bool draw_last(const Work& work) const {
    u32* counter = counters + work.first_part * KV_HEADS + work.kv_head;
    const u32 last = work.parts - 1;
    return threadIdx.x == 0 && atomicInc(counter, last) == last;  // and wraps to 0
  }
  // Every thread calls this once it has written its share of the part.
  void merge_if(bool last, const Work& work) const {
    if (!sync_threads<THREADS>(last)) return;
    merge<THREADS>(work, [&](const Row& row, int column, int first, auto fold) {
      uint2 stats[BATCH];
      uint4 values[BATCH];
      auto each = [&](auto f) {
#pragma unroll
        for (int j = 0; j < BATCH; ++j) {
          if (first + j >= work.parts) break;
          f(*find_part(work, row, first + j), stats[j], values[j]);
        }
      };
      for (u32 least = 0; !least;) {
        each([&](Part& part, uint2& s, uint4& v) {
          look_at(&part.peak, s), look_at(part.values + column, v);
        });
        least = ~0u;
        each([&](Part&, uint2 s, uint4 v) { least = min(min(least, least_of(v)), min(s.x, s.y)); });
      }
      each([&](Part& part, uint2 s, uint4 v) {
        store(part.values + column, float4{});
        fold({unflagged(s.x), unflagged(s.y)},
             {unflagged(v.x), unflagged(v.y), unflagged(v.z), unflagged(v.w)});
      });
    });
    sync_threads<THREADS>();  // many threads read each peak
    const u32 rows = work.rows * GROUP;
    for (u32 at = threadIdx.x; at < rows * work.parts; at += THREADS)
      store(&find_part(work, Row(work, at % rows), at / rows)->peak, float2{});
  }
};

// A block's one task. `attended` must have a buffer of handover.cuh for its parts.
inline void run(const Step* step, const Page* cache, const AttendedFew& attended, u8* memory) {
  let_next_kernel_start();
  Work work = Work::of_round(step, 0);
  if (!work.rows) return;
  work.rows = 1;  // which the compiler cannot know

  const int index = lane() / 4;
  Result total;
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) total.softmax[r] = attended.opening(work, index + 8 * r);
  bool last = false;
#pragma unroll 1
  for (int key = work.first_tile(); key < work.key_end; key = (key / SEGMENT + 1) * SEGMENT) {
    const Segment segment(memory, cache, step->pages() + work.pages, work, key);
    __syncthreads();  // the last segment has been read
    const Result result = attend(segment, work, attended.queries, [&] {
      if (work.parts > 1) last = attended.draw_last(work);
    });
    total.fold(result.softmax, result.values);
  }
  auto column = [](int i) { return warp() * COLUMNS + column_of(i); };
  if (work.parts > 1) {
    attended.write_part(total, work, index, column, post_sums);
    attended.merge_if(last, work);
  } else {
    attended.write(total, work, index, column);
  }
}

}  // namespace few
