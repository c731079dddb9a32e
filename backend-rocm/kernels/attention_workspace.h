// The workspace of attention's backward pass, at `deltas`. Both parts are f32.

// `[batch, heads, queries, size]`: the queries' gradient before its scale, to which all blocks add.
DEVICE float* query_sums(const Arguments& p, int batch, int head, int query) {
  return p.deltas + (((i64)batch * p.heads + head) * p.queries + query) * p.size;
}

// `[batch, heads, 2, queries]`: where the GEMMs for a query's scores and for their gradients start from. Those are its
// `-log_sum_exp / scale`, and its `-(grad_out . out)`.
DEVICE float* starting_values(const Arguments& p, int batch, int head) {
  return query_sums(p, p.batch, 0, 0) + ((i64)batch * p.heads + head) * 2 * p.queries;
}
