// Writes the input of an MTP block's first matmul: each row's normed embedding, and then the normed
// hidden state of the position before it. It also starts the residual stream as zeros, for that
// matmul to add to. Only latency bounds it.
//
// Defines: FORMAT, TOKEN_EPSILON, HIDDEN_EPSILON, and those of hidden.cuh
#include "hidden.cuh"
#include "lookup.cuh"

static_assert(WIDTH % 4 == 0);

struct Pairing {
  const u8* table;
  const float *token_gain, *hidden_gain;
};

// After the model's own layers, `stream` is theirs, and `inputs` already holds the step's tokens.
// In a draft pass `stream` is null.
extern "C" __global__ void __launch_bounds__(THREADS)
    embed_pair(const Step* step, const int* guesses, int* inputs, Pairing pairing, Stream stream,
               const Lane* lanes, half* out, float* residual, RowStats* stats) {
  __shared__ __align__(16) half looked_up[WIDTH_TILES * CHUNK];
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int row = blockIdx.x;
  if (row >= step->rows) return;
  int token = stream.gained ? load_fresh<int>(inputs + row) : step->token(row);
  if (token < 0) token = max(0, load_fresh<int>(guesses + ~token));
  if (!stream.gained && threadIdx.x == 0) inputs[row] = token;  // for penalties

  Row hidden;
  if (stream.gained && row > 0 && step->lane(row - 1) == step->lane(row)) {
    hidden = stream.normed(row - 1);
  } else if (const int position = step->position(row); position > 0) {
    const half* kept = lanes[step->lane(row)][(position - 1) % RING];
    hidden.each([&](float4& v, int column) { v = to_float4(load_fresh<uint2>(kept + column)); });
  }
  look_up<FORMAT, WIDTH_TILES>(pairing.table, token, looked_up);
  Row embedding;
  embedding.each([&](float4& v, int column) { v = to_float4(load<uint2>(looked_up + column)); });

  auto write = [&](Row& part, const float* gain, float epsilon, int first) {
    part.normalize(gain, epsilon);
    part.each([&](float4 v, int column) {
      if (column < WIDTH) store(out + tiled(row, first + column), to_half4(v));
    });
  };
  write(embedding, pairing.token_gain, TOKEN_EPSILON, 0);
  write(hidden, pairing.hidden_gain, HIDDEN_EPSILON, WIDTH);

  Row().each([&](float4 zeros, int column) {
    store(residual + u64(row) * WIDTH_TILES * 128 + column, zeros);
  });
  // The matmul takes the old row's rms as its guess at the new one's, so this claims an rms of 1.
  if (threadIdx.x < WIDTH_TILES) stats[row].squares[threadIdx.x] = float(WIDTH) / WIDTH_TILES;
}
