// Scales each row by its norm. The blocks of a row first leave their `partials` of its sum of squares.
#read x
#write partials out
#numbers factor:f32 epsilon:f32
#entries row_squares normalize_rows

fn own_row() -> u32 { return block / p.partials.shape.w; }
fn first_column() -> u32 { return block % p.partials.shape.w * THREADS + thread; }

fn row_squares() {
  var sum = 0f;
  for (var i = first_column(); i < p.x.shape.w; i += p.partials.shape.w * THREADS) { sum += x(own_row(), i) * x(own_row(), i); }
  sum = across_block(sum, false);
  if thread == 0 { set_partials(own_row(), block % p.partials.shape.w, sum); }
}

fn normalize_rows() {
  var sum = 0f;
  for (var i = thread; i < p.partials.shape.w; i += THREADS) { sum += partials(own_row(), i); }
  let multiplier = p.factor / max(sqrt(across_block(sum, false)), p.epsilon);
  for (var i = first_column(); i < p.x.shape.w; i += p.partials.shape.w * THREADS) { set_out(own_row(), i, multiplier * x(own_row(), i)); }
}
