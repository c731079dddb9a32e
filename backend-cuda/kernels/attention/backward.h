// What the three kernels of attention's backward pass are given, and what they leave each other in the workspace.
//
// With scores S = Q K^T and weights P = exp(scale * S - log_sum_exp):
//   dS = P * (dO V^T - delta), where a query's delta = dO . O
//   dV = P^T dO,   dK = scale * dS^T Q,   dQ = scale * dS K

using portable::Heads;

// The tokens in a tile. The wider a head, the fewer registers the keys' gradient leaves for the scores.
constexpr int KEYS = 128, QUERIES = SIZE == 64 ? 128 : SIZE == 128 ? 64 : 48;
// The queries in a box, and the boxes in a tile of them.
constexpr int BOX_QUERIES = QUERIES < 64 ? QUERIES : 64, QUERY_BOXES = QUERIES / BOX_QUERIES * BOXES;

// What the accumulators of a tile's S and dP start from: -log_sum_exp / scale, and -delta. Past the last query they are
// zero.
struct Starts { float scores[QUERIES], grad_weights[QUERIES]; };

// A tile of dQ^T / scale box by box, as a warpgroup's accumulators lie. A four has rows r and r + 8 of columns
// c and c + 1.
struct Sums { float4 fours[QUERY_BOXES][4][BOX_QUERIES / 8][32]; };  // By box, warp, c / 8 and lane.

struct Problem {
  TensorMap q, k, k_tail, v, grad_out, grad_k, grad_k_tail, grad_v;  // A tail is the third box of a key, if it has one.
  Heads out_heads, grad_out_heads, grad_q_heads;
  const float* log_sum_exp;
  const int* documents;
  Starts* starts;  // Both by sequence, head and tile.
  Sums* sums;
  struct { int q, k, k_tail, v, grad_out, grad_k, grad_k_tail, grad_v; } head_columns;
  int entries, batch, tokens, heads, kv_heads;
  int multiprocessors;
  float scale;

  DEVICE int tiles() const { return ceil_div(tokens, QUERIES); }
};

// The tile of queries that a block of the first or the last kernel takes. They go backwards, so that the kernel between them
// starts on what the first has left in L2, and the last on what that has left.
struct QueryTile {
  u32 index;
  int batch, head, first;
  DEVICE explicit QueryTile(const Problem& p)
      : index(gridDim.x - 1 - blockIdx.x),
        batch(index / p.tiles() / p.heads), head(index / p.tiles() % p.heads), first(index % p.tiles() * QUERIES) {}
};
