// Which tiles each block of matmul_persistent.cu makes, and in what order.
//
// The blocks of a cluster take neighbouring tiles for the same rows. Clusters take those in turns,
// down a BAND of row tiles and then across, so that what runs at once shares its reads in L2.
//
// A last wave that would leave many clusters idle is instead shared out evenly, along with the wave
// before it (stream-K). A tile may then be begun by one cluster and ended by the next, which
// carries on from the first one's sums, so that the order of additions stays the same. Each cluster
// begins such a tile first and ends one last, and has at least a tile's work, so none has to wait.
//
// Defines: BAND, LEAST_SAVING (in chunks, for which that is worth while), and those of cluster.cuh
// and panel.cuh
#pragma once
#include "cluster.cuh"
#include "panel.cuh"

// A tile can change hands between splits, or if it has only one, between any two chunks.
constexpr int PARTS = SPLITS > 1 ? SPLITS : CHUNKS;
inline int part_chunk(int part) { return part * CHUNKS / PARTS; }

struct Item {
  int tile, first_row, tokens;
  int begin, end;  // in parts
  bool last;       // of this block's
};

// Calls f(item) for each of this block's.
inline void each_item(int rows, auto f) {
  constexpr u32 COLUMNS = ceil_div(TILES, CLUSTER);
  const u32 row_tiles = ceil_div(rows, TOKENS), items = row_tiles * COLUMNS;
  const u32 clusters = gridDim.x / CLUSTER, own = blockIdx.x / CLUSTER;
  const u32 waves = items / clusters, over = items % clusters;
  const u32 saved = (clusters - over) * PARTS / clusters * CHUNKS / PARTS;
  const bool share = waves && over && saved >= LEAST_SAVING;

  // After the tiles that it takes whole, a cluster goes backwards from part `end` to `begin`.
  const int whole = share ? waves - 1 : waves + (own < over);
  const u32 before = whole * clusters * PARTS, parts = share * (clusters + over) * PARTS;
  const int begin = before + own * parts / clusters;
  int end = before + (own + 1) * parts / clusters;
#pragma unroll 1
  for (int i = 0; i < whole || begin < end; ++i) {
    Item item{.end = PARTS};
    u32 index = i * clusters + own;
    if (i >= whole) {
      index = (end - 1) / PARTS;
      item.begin = max(begin - int(index * PARTS), 0), item.end = end - index * PARTS;
      end = index * PARTS;
    }
    const u32 band = index / (BAND * COLUMNS), within = index % (BAND * COLUMNS);
    const u32 height = min(BAND, row_tiles - band * BAND);
    const int tile = within / height * CLUSTER + cluster_rank();
    // A block with no tile left still does its share of the copies, so it repeats its neighbour's.
    item.tile = Epilogue::BACKWARDS ? max(TILES - 1 - tile, 0) : min(tile, TILES - 1);
    item.first_row = (band * BAND + within % height) * TOKENS;
    item.tokens = tile < TILES && item.end == PARTS ? min(TOKENS, rows - item.first_row) : 0;
    item.last = i + 1 >= whole && begin >= end;
    f(item);
  }
}
