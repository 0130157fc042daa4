// One step of a pooling model, as pooling_backend.py packs it: this header, then its arrays.
#pragma once
#include "common.cuh"

// Up to 64 rows of one input, from position `first_query` on.
struct QueryTile {
  int first_row, length;  // of the whole input
  int first_query;
};

struct PackedStep {
  int rows;  // comes first as in step.cuh, since the matmuls read it from there
  int inputs, query_tiles;
  int first_result;  // the host reads one half of the results while the next step fills the other

  const int* array(int offset) const { return reinterpret_cast<const int*>(this + 1) + offset; }
  int token(int row) const { return *array(row); }
  int position(int row) const { return *array(rows + row); }
  int segment(int row) const { return *array(2 * rows + row); }
  int first_row(int input) const { return *array(3 * rows + input); }  // or, past the last, `rows`
  QueryTile query_tile(int i) const {
    return reinterpret_cast<const QueryTile*>(array(3 * rows + inputs + 1))[i];
  }
};
