// Causal flash attention on Hopper, for steps with prompts. It gives the bits of attention.cu.
//
// The softmax's instructions and the power limit bound it, with the tensor cores 70% busy.
// Producer warps stream queries, keys and values through a ring each, and run ahead from one task
// into the next. Each consumer warpgroup has 64 rows. It starts a tile's scores together with the
// values of the tile before, and works out the softmax while another warpgroup has the tensor
// cores.
//
// A thread has registers for 128 columns of a result, as it keeps both a segment's and the total.
// So with wider heads two warpgroups share their rows, and divide a slice of the values.
//
// Defines: WARPGROUPS, QUERY_STAGES, STAGES, SHARED_BYTES, ONLY_SAMPLED (if no other row's result
// is read), and those of attention_rows.cuh
#include "attention_rows.cuh"
#include "mma.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

constexpr bool SHARE_ROWS = HEAD_SIZE > 128;
constexpr int ROWS = SHARE_ROWS ? 64 : 64 * WARPGROUPS, COLUMNS = SHARE_ROWS ? 128 : HEAD_SIZE;
constexpr int CONSUMERS = WARPGROUPS * 128, THREADS = CONSUMERS + 128;
constexpr int TILE_PAGES = KEYS / PAGE_TOKENS, TILE_BYTES = TILE_PAGES * sizeof(Page);
static_assert(!KV_Q8 && (!SHARE_ROWS || WARPGROUPS * COLUMNS == SLICE));

using Result = WeightedValues<2, COLUMNS>;

template <int LENGTH, int BYTES>
struct alignas(128) Ring {
  using Place = Cursor<LENGTH>;
  u8 stages[LENGTH][BYTES];
  Barrier full[LENGTH], empty[LENGTH];

  void init(int producers) {
    if (threadIdx.x < LENGTH)
      full[threadIdx.x].init(producers), empty[threadIdx.x].init(CONSUMERS / 32);
  }
  // For a producer. A barrier that is new counts as having finished the phase before its first.
  u8* claim(Place at) {
    empty[at.stage].wait(at.parity ^ 1);
    return stages[at.stage];
  }
  // For a consumer warp, which releases the stage once its wgmmas are over.
  u32 take(Place at) {
    full[at.stage].wait(at.parity);
    return address(at);
  }
  u32 address(Place at) const { return shared_address(stages[at.stage]); }
  void release(Place& at) {
    if (is_copier()) empty[at.stage].arrive();
    at.advance();
  }
};
using QueryRing = Ring<QUERY_STAGES, ROWS * HEAD_SIZE * sizeof(half)>;
using TileRing = Ring<STAGES, TILE_BYTES>;

struct Shared {
  QueryRing queries;
  TileRing keys, values;
};
static_assert(sizeof(Shared) <= SHARED_BYTES,
              "attention_tiling.py and attention_prompts.cu disagree");

// Shows the compiler that all lanes agree, so that loops and descriptors use uniform registers.
inline int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// A warp asks whether any of a task's rows is sampled.
inline bool has_sample(const Step* step, const Work& work) {
  bool found = false;
#pragma unroll 1
  for (int i = lane(); i < step->samples; i += 32)
    found |= u32(step->sampled_row(i) - work.row) < work.rows;
  return __any_sync(ALL_LANES, found);
}

// Calls f(work, slice) for each of the block's tasks and each slice of its values.
//
// Memory bounds the tasks of decoding streams and the tensor cores those of prompts, and sorting by
// length puts each kind together. So half of the blocks go backwards, to keep both busy at once.
inline void each_pass(const Step* step, auto f) {
  const bool backwards = step->sequences > 1 && blockIdx.x / KV_HEADS % 2;
#pragma unroll 1
  for (u32 pass = 0;; ++pass) {
    __syncwarp();
    const int round = pass / SLICES, left = Work::rounds(step) - 1 - round;
    Work work = Work::of_round(step, backwards && left >= 0 ? left : round);
    work.rows = uniform(work.rows), work.position = uniform(work.position),
    work.parts = uniform(work.parts);
    work.key_begin = uniform(work.key_begin), work.key_end = uniform(work.key_end);
    if (!work.rows) return;
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (!ONLY_SAMPLED || has_sample(step, work)) f(work, pass % SLICES);
  }
}

// Two warps. A stage is [slice][row], laid out as keys are. Spare rows are zeros, for which the
// tensor cores take less power.
inline void produce_queries(QueryRing& ring, const Step* step, const half* queries) {
  QueryRing::Place at;
  each_pass(step, [&](const Work& work, int) {
    const u32 stage = shared_address(ring.claim(at)), first = lane() / 8 * 8;
#pragma unroll 1
    for (int row = warp() % 2 * 8 + lane() % 8; row < round_up(work.rows * GROUP, 64); row += 16) {
      const half* query = Row(work, row).query(queries, work) + first;
#pragma unroll
      for (int i = 0; i < HEAD_SIZE; i += 32)
        copy_16_async(stage + in_tile(row, first) + in_tile(i / SLICE * ROWS, i % SLICE), query + i,
                      row < work.rows * GROUP);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    publish_shared();
    ring.full[at.stage].arrive();
    at.advance();
  });
}

// A warp copies a page's first `real` keys, and makes the others zeros.
inline void copy_part(u8* to, const Page* page, int real) {
#pragma unroll 1
  for (u32 at = lane() * 16; at < sizeof(Page); at += 32 * 16)
    copy_16_async(shared_address(to) + at, page->blocks + at,
                  int(at / EIGHT_KEYS_BYTES * 8 + lane() % 8) < real);
}

// The usual tile takes few instructions, which a producer takes away from the consumers.
inline void copy_whole_tile(TileRing& ring, TileRing::Place at, const Work& work, const Page* cache,
                            const int* pages) {
  int numbers[TILE_PAGES];
#pragma unroll
  for (int i = 0; i < TILE_PAGES; ++i) numbers[i] = __ldg(pages + i);
  Page* stage = reinterpret_cast<Page*>(ring.claim(at));
  if (!is_copier()) return;
  begin_copies(ring.full[at.stage], TILE_BYTES);
  // No other task reads a decoding stream's keys. Where many heads share a key, a prompt's tasks
  // have as few rows as a stream with drafts, but they fill the block.
  const bool read_once = work.rows <= 1 + MAX_DRAFTS && work.rows < ROWS / GROUP;
#pragma unroll
  for (int i = 0; i < TILE_PAGES; ++i) {
    const Page* page = find_page(cache, numbers[i], work.kv_head);
    if (read_once) copy<true>(stage + i, page, sizeof(Page), ring.full[at.stage]);
    else copy<false>(stage + i, page, sizeof(Page), ring.full[at.stage]);
  }
}

// One warp. In a tile at either end, its first lanes each see to a page. Keys that no row sees may
// be anything, as their scores are masked. Their values must be zeros: a weight of 0 keeps a NaN.
template <bool VALUES>
void produce_tiles(TileRing& ring, const Step* step, const Page* cache) {
  TileRing::Place at;
  auto fill = [&](const Page* page, int real) {
    const bool in_bulk = lane() < TILE_PAGES && real >= (VALUES ? PAGE_TOKENS : 1);
    const u32 bulk_lanes = __ballot_sync(ALL_LANES, in_bulk);
    u8* stage = ring.claim(at);
    if (in_bulk)
      copy<false>(stage + lane() * sizeof(Page), page, sizeof(Page), ring.full[at.stage]);
    if (VALUES && __popc(bulk_lanes) < TILE_PAGES) {
#pragma unroll 1
      for (int i = 0; i < TILE_PAGES; ++i)
        if (!(bulk_lanes >> i & 1))
          copy_part(stage + i * sizeof(Page), (const Page*)__shfl_sync(ALL_LANES, u64(page), i),
                    __shfl_sync(ALL_LANES, real, i));
      asm volatile("cp.async.wait_all;" ::: "memory");
      publish_shared();
    }
    __syncwarp();
    if (lane() == 0) begin_copies(ring.full[at.stage], __popc(bulk_lanes) * sizeof(Page));
    at.advance();
  };
  each_pass(step, [&](const Work& work, int slice) {
    const int* pages = step->pages() + work.pages;
    const Page* first = cache + (VALUES ? SLICES + slice : 0);
    constexpr int STAGES_OF_A_TILE = VALUES ? 1 : SLICES;
#pragma unroll 1
    for (int tile = work.first_tile(); tile < work.key_end; tile += KEYS) {
      if (tile >= work.key_begin && tile + KEYS <= work.key_end) {
#pragma unroll 1
        for (int i = 0; i < STAGES_OF_A_TILE; ++i, at.advance())
          copy_whole_tile(ring, at, work, first + i, pages + u32(tile) / PAGE_TOKENS);
        continue;
      }
      const u32 key = tile + lane() % TILE_PAGES * PAGE_TOKENS;
      const int real = WINDOW && key + PAGE_TOKENS <= work.key_begin ? 0 : work.key_end - key;
      const Page* page =
          real > 0 ? find_page(first, __ldg(pages + key / PAGE_TOKENS), work.kv_head) : cache;
#pragma unroll 1
      for (int i = 0; i < STAGES_OF_A_TILE; ++i) fill(page + i, real);
    }
  });
}

struct Consumer {
  Shared& shared;
  const int warpgroup;
  QueryRing::Place query_at;
  TileRing::Place key_at, value_at;

  int first_index() const { return SHARE_ROWS ? 0 : warpgroup * 64; }  // of the warpgroup's rows
  int lane_index(int r) const { return first_index() + warp() % 4 * 16 + lane() / 4 + 8 * r; }
  int first_column() const { return SHARE_ROWS ? warpgroup * COLUMNS : 0; }  // in a slice

  // Three warpgroups start their wgmmas in turn, so that one's softmax falls under another's
  // wgmmas. Two are faster without.
  static constexpr bool TAKE_TURNS = WARPGROUPS > 2;
  void await_turn() const { asm volatile("bar.sync %0, 256;" ::"r"(2 + warpgroup) : "memory"); }
  void pass_turn() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(2 + (warpgroup + 1) % WARPGROUPS) : "memory");
  }

  struct Queries {
#if HEAD_SIZE <= 128  // in registers, which spares shared memory's bandwidth
    uint4 fragments[HEAD_SIZE / 16];

    explicit Queries(u32 rows) {
      rows += in_tile(warp() % 4 * 16 + lane() % 16, lane() / 16 * 8);
#pragma unroll
      for (int i = 0; i < HEAD_SIZE / 16; ++i)
        fragments[i] = load_matrices(rows + in_tile(0, i * 16));
    }
    uint4 operator()(int, int step) const { return fragments[step]; }
#else
    u64 first;

    explicit Queries(u32 rows) : first(operand(rows, BLOCK_BYTES, EIGHT_KEYS_BYTES)) {}
    u64 operator()(int slice, int step) const {
      return advanced(first, in_tile(slice * ROWS, step * 16));
    }
#endif
  };

  void await_keys() {
    TileRing::Place at = key_at;
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice, at.advance()) shared.keys.take(at);
  }
  void start_scores(Scores& scores, const Queries& q) {
    TileRing::Place at = key_at;
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice, at.advance()) {
      const u64 keys = operand(shared.keys.address(at), BLOCK_BYTES, EIGHT_KEYS_BYTES);
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < SLICE / 16; ++step)
        wgmma<KEYS>(scores, q(slice, step), advanced(keys, in_tile(0, step * 16)), slice || step);
    }
    wgmma_commit();
  }
  void release_keys() {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) shared.keys.release(key_at);
  }

  Result attend(const Work& work, const Attended& attended) {
    const bool in_turns = TAKE_TURNS && work.rows * GROUP > ROWS - 64;
    auto position = [&](int r) { return work.position + Row(work, lane_index(r)).token; };
    const int positions[] = {position(0), position(1)};
    Result total, segment;
#pragma unroll
    for (int r = 0; r < 2; ++r) total.softmax[r] = attended.opening(work, lane_index(r));

    // Of the latest tile of scores: whether it opens a segment, and whether it raised any of the
    // warp's peaks. If it opens one, those are the total's, and `factors` fold the last one in.
    bool opens_segment = true, raised = false;
    float2 factors[2] = {};
    Scores scores;
    Weights weights;
    auto weigh_scores = [&](int key, bool first) {
      pin(scores), release_keys();
      if (work.needs_mask(key)) mask(scores, key, positions);
      auto& softmax = segment.softmax;
      if (opens_segment) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          if (!first) factors[r] = total.softmax[r].fold(softmax[r].across_lanes());
          softmax[r] = {max(warp_reduce<4>(lane_peak(scores, r), Max()), -INFINITY)};
        }
        if (!first) raised = __any_sync(ALL_LANES, factors[0].x != 1 || factors[1].x != 1);
      } else {
        const float peaks[] = {lane_peak(scores, 0), lane_peak(scores, 1)};
        raised = __any_sync(ALL_LANES,
                            softmax[0].is_passed_by(peaks[0]) | softmax[1].is_passed_by(peaks[1]));
        if (raised)
#pragma unroll
          for (int r = 0; r < 2; ++r)
            factors[r].x = softmax[r].raise(warp_reduce<4>(peaks[r], Max()));
      }
      softmax[0].weigh(scores, 0), softmax[1].weigh(scores, 1);
      pin(scores);
    };
    // Brings the values of the tiles before into line with the peaks.
    auto align_values = [&] {
      if (opens_segment) total.blend(segment.values, factors, raised);
      else if (raised) segment.scale(0, factors[0].x), segment.scale(1, factors[1].x);
      pin(segment.values);
    };
    auto start_values = [&] {
      const u32 tile = shared.values.address(value_at) + in_tile(0, first_column());
      const u64 values = operand(tile, EIGHT_KEYS_BYTES, BLOCK_BYTES);
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < KEYS / 16; ++step)
        wgmma<COLUMNS, true>(segment.values, weights[step], advanced(values, in_tile(step * 16, 0)),
                             step || !opens_segment);
      wgmma_commit();
    };
    auto end_values = [&] {
      wgmma_wait<0>(), pin(segment.values), shared.values.release(value_at);
    };

    const Queries q(shared.queries.take(query_at) + in_tile(first_index(), 0));
    await_keys(), start_scores(scores, q);
    wgmma_wait<0>(), weigh_scores(work.first_tile(), true);
    if (!SHARE_ROWS) shared.queries.release(query_at);
    int key = work.first_tile() + KEYS;
    if (key < work.key_end) await_keys();
    to_weights<2>(scores, weights);
#pragma unroll 1
    while (key < work.key_end) {
      if (in_turns) await_turn();
      start_scores(scores, q);
      align_values(), shared.values.take(value_at);
      start_values();
      if (in_turns) pass_turn();
      opens_segment = key % SEGMENT == 0;
      wgmma_wait<1>(), weigh_scores(key, false);
      // The branch also keeps ptxas from moving the wait for the values ahead of the weighing.
      if ((key += KEYS) < work.key_end) await_keys();
      end_values(), to_weights<2>(scores, weights);
    }
    align_values();
    if (SHARE_ROWS) shared.queries.release(query_at);
    shared.values.take(value_at);
    start_values(), end_values();
    total.fold(segment.softmax, segment.values);
    return total;
  }

  // For a task with too few rows to reach this warpgroup.
  void skip(const Work& work) {
    shared.queries.take(query_at), shared.queries.release(query_at);
#pragma unroll 1
    for (int key = work.first_tile(); key < work.key_end; key += KEYS) {
      shared.keys.take(key_at), shared.keys.release(key_at);
      shared.values.take(value_at), shared.values.release(value_at);
    }
  }

  void run(const Step* step, const Attended& attended) {
    if (TAKE_TURNS && warpgroup == WARPGROUPS - 1) pass_turn();
    each_pass(step, [&](const Work& work, int slice) {
      if (SHARE_ROWS || first_index() < work.rows * GROUP) {
        const Result result = attend(work, attended);
        const int first = slice * SLICE + first_column();
        if (work.parts > 1)
          attended.write_part(result, work, lane_index(0),
                              [&](int i) { return first + column_of(i); });
        else attended.write_wide(result, work, lane_index(0), first);
        __syncwarp();  // or ptxas takes the warp for divergent in every later task
      } else {
        skip(work);
      }
      if (work.parts > 1 && slice == SLICES - 1) attended.merge_if_last<CONSUMERS>(work);
    });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_prompts(const Step* step, const Page* cache, const Page** progress,
                      Attended attended) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  shared.queries.init(64), shared.keys.init(1), shared.values.init(1);
  publish_shared();
  __syncthreads();

  if (const int role = uniform_warp() - CONSUMERS / 32; role >= 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(WARPGROUPS == 2 ? 24 : 32));
    if (role == 0) produce_tiles<false>(shared.keys, step, cache);
    else if (role == 1) produce_tiles<true>(shared.values, step, cache);
    else produce_queries(shared.queries, step, attended.queries);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(WARPGROUPS == 2 ? 240 : 160));
    // A step with prompts may take seconds, so the host is shown which layer it has reached.
    if (blockIdx.x == 0 && threadIdx.x == 0) *progress = cache;
    Consumer{shared, uniform_warp() / 4}.run(step, attended);
  }
}
