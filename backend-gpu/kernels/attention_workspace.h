// The workspace of a backward pass of attention in five GEMMs, at `deltas`. Both parts are f32, and in both a head's
// queries are padded to whole tiles of QUERY_TILE.

DEVICE int padded_queries(const Arguments& p) { return ceil_div<u32>(p.queries, QUERY_TILE) * QUERY_TILE; }

// `[batch, heads, queries, size]`: the queries' gradient before its scale, to which all blocks add.
DEVICE float* query_sums(const Arguments& p, int batch, int head, int query) {
  return p.deltas + (((i64)batch * p.heads + head) * padded_queries(p) + query) * p.size;
}

// Within a tile those lie by eights of columns, and then by query, the even ones first. So what the lanes of a warp have
// in the same accumulator of `mma.sync` lies in one cache line.
DEVICE int in_tile_of_sums(u32 query, int column) { return column * QUERY_TILE + (query % 2 * (QUERY_TILE / 2) + query / 2) * 8; }

// `[batch, heads, 2, queries]`: where the GEMMs for a query's scores and for their gradients start from. Those are its
// `-log_sum_exp / scale`, and its `-(grad_out . out)`, or zeros for padding.
DEVICE float* starting_values(const Arguments& p, int batch, int head) {
  return query_sums(p, p.batch, 0, 0) + ((i64)batch * p.heads + head) * 2 * padded_queries(p);
}
