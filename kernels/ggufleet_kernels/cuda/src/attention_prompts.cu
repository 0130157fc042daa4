// Causal flash attention on Hopper, for steps with prompts. It gives the bits of attention.cu.
//
// The softmax's instructions and the power limit bound it, with the tensor cores 75% busy.
// Producer warps stream queries, keys and values through a ring each, and run ahead from one task
// into the next. Each consumer warpgroup has 64 rows. It starts a tile's scores together with the
// values of the tile before, and works out the softmax while another warpgroup has the tensor
// cores.
//
// A thread has registers for 128 columns of a result, as it keeps both a segment's and the total.
// So with wider heads two warpgroups share their rows, and divide a slice of the values.
//
// Defines: WARPGROUPS, QUERY_STAGES, TILE_STAGES, SHARED_BYTES, ONLY_SAMPLED (if no other row's
// result is read), and those of attention_rows.cuh
#include "attention_rows.cuh"
#include "mma.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

constexpr bool SHARE_ROWS = HEAD_SIZE > 128;
constexpr int ROWS = SHARE_ROWS ? 64 : 64 * WARPGROUPS, COLUMNS = SHARE_ROWS ? 128 : HEAD_SIZE;
constexpr int CONSUMERS = WARPGROUPS * 128, THREADS = CONSUMERS + 128;
constexpr int TILE_PAGES = KEYS / PAGE_TOKENS, TILE_BYTES = TILE_PAGES * sizeof(Page);
static_assert(!KV_Q8 && (!SHARE_ROWS || WARPGROUPS * COLUMNS == SLICE));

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
using KeyRing = Ring<ceil_div(TILE_STAGES, 2), TILE_BYTES>;
using ValueRing = Ring<TILE_STAGES / 2, TILE_BYTES>;
static_assert(ceil_div(TILE_STAGES, 2) >= SLICES, "a tile's scores hold all its keys at once");

// A task, for one slice of its values. One with no rows follows a block's last.
struct Pass : Work {
  int slice;
};

struct Shared {
  QueryRing queries;
  KeyRing keys;
  ValueRing values;
  // A pass comes with its queries but outlasts them, so it has twice their places.
  Pass passes[2][QUERY_STAGES];

  Pass& pass(QueryRing::Place at) { return passes[at.parity][at.stage]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES,
              "attention_tiling.py and attention_prompts.cu disagree");

// Shows the compiler that all lanes agree, so that loops and descriptors use uniform registers.
inline int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
inline Work uniform(Work work) {
  work.rows = uniform(work.rows), work.position = uniform(work.position);
  work.key_begin = uniform(work.key_begin), work.key_end = uniform(work.key_end);
  return work;
}

// A warp asks whether any of a task's rows is sampled.
inline bool has_sample(const Step* step, const Work& work) {
  bool found = false;
#pragma unroll 1
  for (int i = lane(); i < step->samples; i += 32)
    found |= u32(step->sampled_row(i) - work.row) < work.rows;
  return __any_sync(ALL_LANES, found);
}

// For a producer, calls f(work, slice) for each of the block's tasks and each slice of its values.
//
// Memory bounds the tasks of decoding streams and the tensor cores those of prompts, and sorting by
// length puts each kind together. So blocks start at different rounds, to keep both busy at once.
inline void each_pass(const Step* step, auto f) {
#pragma unroll 1
  for (u32 pass = 0;; ++pass) {
    __syncwarp();
    const u32 round = pass / SLICES, rounds = Work::rounds(step);
    if (round == rounds) return;
    const u32 shift = step->sequences > 1 ? blockIdx.x / KV_HEADS : 0;
    const Work work = uniform(Work::of_round(step, (round + shift) % rounds));
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (!ONLY_SAMPLED || has_sample(step, work)) f(work, pass % SLICES);
  }
}

// Two warps, which also tell the consumers of each pass. A stage is [slice][row], laid out as keys
// are. Spare rows are zeros, for which the tensor cores take less power.
inline void produce_queries(Shared& shared, const Step* step, const half* queries) {
  QueryRing& ring = shared.queries;
  QueryRing::Place at;
  each_pass(step, [&](const Work& work, int slice) {
    const u32 stage = shared_address(ring.claim(at)), first = lane() / 8 * 8;
    if (threadIdx.x % 64 == 0) shared.pass(at) = {work, slice};
    __syncwarp();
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
  ring.claim(at);
  if (threadIdx.x % 64 == 0) shared.pass(at).rows = 0;
  ring.full[at.stage].arrive();
}

// A warp copies a page's first `real` keys, and makes the others zeros.
inline void copy_part(u8* to, const Page* page, int real) {
#pragma unroll 1
  for (u32 at = lane() * 16; at < sizeof(Page); at += 32 * 16)
    copy_16_async(shared_address(to) + at, page->blocks + at,
                  int(at / EIGHT_KEYS_BYTES * 8 + lane() % 8) < real);
}

// The usual tile takes few instructions, which a producer takes away from the consumers.
inline void copy_whole_tile(auto& ring, auto at, const Work& work, const Page* cache,
                            auto page_number) {
  int numbers[TILE_PAGES];
#pragma unroll
  for (int i = 0; i < TILE_PAGES; ++i) numbers[i] = page_number(i);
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
template <bool VALUES, class TileRing>
void produce_tiles(TileRing& ring, const Step* step, const Page* cache) {
  typename TileRing::Place at;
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
    // A load may queue behind the copies, so each lane looks up a page's number well ahead.
    auto look_up = [&](int first_key) {
      const u32 key = min(max(first_key + lane() * PAGE_TOKENS, work.key_begin), work.key_end - 1);
      return __ldg(pages + key / PAGE_TOKENS);
    };
    int numbers = 0, next_numbers = look_up(work.first_tile());
#pragma unroll 1
    for (int tile = work.first_tile(); tile < work.key_end; tile += KEYS) {
      const u32 holder = u32(tile - work.first_tile()) / PAGE_TOKENS % 32;
      if (holder == 0) numbers = next_numbers, next_numbers = look_up(tile + 32 * PAGE_TOKENS);
      auto page_number = [&](int i) { return __shfl_sync(ALL_LANES, numbers, holder + i); };
      if (tile >= work.key_begin && tile + KEYS <= work.key_end) {
#pragma unroll 1
        for (int i = 0; i < STAGES_OF_A_TILE; ++i, at.advance())
          copy_whole_tile(ring, at, work, first + i, page_number);
        continue;
      }
      const u32 key = tile + lane() % TILE_PAGES * PAGE_TOKENS;
      const int real = WINDOW && key + PAGE_TOKENS <= work.key_begin ? 0 : work.key_end - key;
      const Page* page = find_page(first, page_number(lane() % TILE_PAGES), work.kv_head);
#pragma unroll 1
      for (int i = 0; i < STAGES_OF_A_TILE; ++i) fill(page + i, real);
    }
  });
}

// Whether any of the warp's lanes has `condition`, which is seldom.
inline bool rarely(bool condition) {
  return __builtin_expect(__any_sync(ALL_LANES, condition), false);
}
// ptxas moves nothing across this, and would otherwise start a wait as early as it can.
inline void keep_order() { asm volatile("pmevent 0;" ::: "memory"); }
// These keep the compiler from putting off the work that makes a value.
inline void hold(float& value) { asm volatile("" : "+f"(value)); }
template <int LANE_ROWS>
void hold(Weights& weights) {
#pragma unroll
  for (uint4& w : weights) {
    asm volatile("" : "+r"(w.x), "+r"(w.z));
    if (LANE_ROWS > 1) asm volatile("" : "+r"(w.y), "+r"(w.w));
  }
}

struct Consumer {
  Shared& shared;
  const int warpgroup;
  QueryRing::Place query_at;
  KeyRing::Place key_at;
  ValueRing::Place value_at;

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

  // A tile in slices leaves the ring no room for all of the next, which therefore comes late. So
  // it is not awaited ahead, during the softmax, but a slice at a time as the scores need it.
  void await_keys_ahead() {
    if (SLICES == 1) shared.keys.take(key_at);
  }
  void start_scores(Scores& scores, const Queries& q) {
    KeyRing::Place at = key_at;
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice, at.advance()) {
      if (SLICES > 1) shared.keys.take(at);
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

  // Registers are short, so only what every tile needs is copied out of `task`.
  template <int LANE_ROWS>
  WeightedValues<LANE_ROWS, COLUMNS> attend(const Work& task, const Attended& attended) {
    const Work work = uniform(task);
    const bool in_turns = TAKE_TURNS && LANE_ROWS > 1 && work.rows * GROUP > ROWS - 64;
    auto position = [&](int r) { return task.position + Row(task, lane_index(r)).token; };
    auto each_row = [](auto f) {
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) f(r);
    };
    WeightedValues<LANE_ROWS, COLUMNS> total, segment;
    auto& softmax = segment.softmax;
    each_row([&](int r) { total.softmax[r] = attended.opening(task, lane_index(r)); });

    Scores scores;
    Weights weights = {};
    float2 factors[LANE_ROWS] = {};  // that fold the last segment into the total
    auto close_segment = [&] {
      bool raised = false;
      each_row([&](int r) {
        factors[r] = total.softmax[r].fold(softmax[r].across_lanes());
        raised |= factors[r].x != 1;
      });
      if (rarely(raised)) each_row([&](int r) { total.scale(r, factors[r].x); });
    };
    // If their tile `opened` a segment, the last one's values first go into the total.
    auto start_values = [&](bool opened, bool inner) {
      if (opened) total.blend(segment.values, factors, false), pin(segment.values);
      if (opened || !inner) wgmma_begin();
      const u32 tile = shared.values.address(value_at) + in_tile(0, first_column());
      const u64 values = operand(tile, EIGHT_KEYS_BYTES, BLOCK_BYTES);
#pragma unroll
      for (int step = 0; step < KEYS / 16; ++step)
        wgmma<COLUMNS, true>(segment.values, weights[step], advanced(values, in_tile(step * 16, 0)),
                             step || !opened);
      wgmma_commit();
    };
    auto end_values = [&] {
      wgmma_wait<0>(), pin(segment.values), shared.values.release(value_at);
    };

    const Queries q(shared.queries.address(query_at) + in_tile(first_index(), 0));
    int key = work.first_tile();
    // Of the tile at `key`. An `inner` one is known to be followed by another.
    auto weigh_scores = [&](bool first, bool opens, bool masked, bool inner) {
      pin(scores), release_keys();
      if (masked) mask(scores, key, {position(0), position(1)});
      float peaks[LANE_ROWS];
      each_row([&](int r) { peaks[r] = lane_peak(scores, r); });
      if (opens) {
        each_row([&](int r) { softmax[r] = {max(warp_reduce<4>(peaks[r], Max()), -INFINITY)}; });
      } else {
        bool raised = false;
        each_row([&](int r) { raised |= softmax[r].is_passed_by(peaks[r]); });
        if (rarely(raised)) {
          wgmma_wait<0>(), pin(segment.values);
          each_row(
              [&](int r) { segment.scale(r, softmax[r].raise(warp_reduce<4>(peaks[r], Max()))); });
          pin(segment.values);
        }
      }
      Scores weighed;  // In place, ptxas would serialize the wgmmas.
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) weighed[i] = scores[i];
      auto weigh = [&](int r) { softmax[r].weigh(weighed, r), hold(softmax[r].sum); };
      weigh(0);  // while the values of the tile before are still being added
      if (inner || key + KEYS < work.key_end) await_keys_ahead();
      keep_order();
      if (!first) end_values();
      if constexpr (LANE_ROWS > 1) weigh(1);
      to_weights<LANE_ROWS>(weighed, weights), hold<LANE_ROWS>(weights);
      shared.values.take(value_at);
      key += KEYS;
    };
    // The scores at `key`, with the values of the tile before.
    auto next_tile = [&](bool opened, bool opens, bool masked, bool inner) {
      if (in_turns) await_turn();
      start_scores(scores, q), start_values(opened, inner);
      if (in_turns) pass_turn();
      if (opens) close_segment();
      wgmma_wait<1>(), weigh_scores(false, opens, masked, inner);
    };

    await_keys_ahead(), start_scores(scores, q);
    wgmma_wait<0>(), weigh_scores(true, true, work.needs_mask(key), false);
    if (!SHARE_ROWS) shared.queries.release(query_at);
    bool opened = true;
#pragma unroll 1
    while (key < work.key_end) {
      // Most tiles need no mask. Unrolled a segment at a time, they have few branches left.
      if (SLICES == 1 && key % SEGMENT == KEYS && !work.needs_mask(key)) {
#pragma unroll 1
        for (const int end = min(work.position, work.key_end - 1) - SEGMENT; key <= end;)
#pragma unroll
          for (int i = 0; i < SEGMENT; i += KEYS)
            next_tile(i == 0, i + KEYS == SEGMENT, false, true);
        opened = true;
      }
      const bool opens = key % SEGMENT == 0;
      next_tile(opened, opens, work.needs_mask(key), false);
      opened = opens;
    }
    if (SHARE_ROWS) shared.queries.release(query_at);
    start_values(opened, false), end_values();
    total.fold(softmax, segment.values);
    return total;
  }

  template <int LANE_ROWS>
  void work_on(const Pass& task, const Attended& attended) {
    const auto result = attend<LANE_ROWS>(task, attended);
    const int first = task.slice % SLICES * SLICE + first_column();
    const Work work = task;
    if (uniform(work.parts) > 1)
      attended.write_part(result, work, lane_index(0), [&](int i) { return first + column_of(i); });
    else attended.write_wide(result, work, lane_index(0), first);
    __syncwarp();  // or ptxas takes the warp for divergent in every later task
  }

  // For a task with too few rows to reach this warpgroup.
  void skip(const Work& work) {
    shared.queries.release(query_at);
#pragma unroll 1
    for (int key = work.first_tile(); key < work.key_end; key += KEYS) {
      shared.keys.take(key_at), shared.keys.release(key_at);
      shared.values.take(value_at), shared.values.release(value_at);
    }
  }

  void run(const Attended& attended) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (TAKE_TURNS && warpgroup == WARPGROUPS - 1) pass_turn();
#pragma unroll 1
    while (true) {
      __syncwarp();
      shared.queries.take(query_at);
      const Pass& pass = shared.pass(query_at);
      const int rows = uniform(pass.rows) * GROUP;
      if (!rows) return;
      if (!SHARE_ROWS && first_index() >= rows) skip(uniform(pass));
      else if (rows <= 8) work_on<1>(pass, attended);  // a decoding stream, at half the work
      else work_on<2>(pass, attended);
      if (uniform(pass.parts > 1 && pass.slice == SLICES - 1))
        attended.merge_if_last<CONSUMERS>(pass);
    }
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
    else produce_queries(shared, step, attended.queries);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(WARPGROUPS == 2 ? 240 : 160));
    // A step with prompts may take seconds, so the host is shown which layer it has reached.
    if (blockIdx.x == 0 && threadIdx.x == 0) *progress = cache;
    Consumer{shared, uniform_warp() / 4}.run(attended);
  }
}
