// A block takes an expert, and each of its threads a stretch of the assignments. `slots` and `sources` start as -1.
#read picks
#write groups slots sources
#entries count_picks assign

var<workgroup> counts: array<u32, THREADS>;

fn stretch() -> vec2u {
  let all = p.picks.shape.z * p.picks.shape.w;
  return min(vec2(thread, thread + 1) * ceil_div(all, THREADS), vec2(all));
}

// The expert's assignments in the stretches of so many `threads`.
fn picks_before(threads: u32) -> u32 {
  var count = 0u;
  for (var i = stretch().x; i < stretch().y; i++) { count += u32(picks_words[p.picks.offset + i] == block); }
  counts[thread] = count;
  workgroupBarrier();
  var sum = 0u;
  for (var other = 0u; other < threads; other++) { sum += counts[other]; }
  return sum;
}

fn count_picks() {
  let length = picks_before(select(0, THREADS, thread == 0));
  if thread == 0 { set_groups_int(block, 1, length); }
}

fn assign() {
  var row = 0u;
  for (var expert = 0u; expert < block; expert++) { row += round_up(groups_int(expert, 1), GROUP_ALIGNMENT); }
  if thread == 0 { set_groups_int(block, 0, row); }
  row += picks_before(thread);
  for (var i = stretch().x; i < stretch().y; i++) {
    if picks_words[p.picks.offset + i] != block { continue; }
    slots_words[p.slots.offset + i] = row;
    set_sources_int(0, row, i);
    row++;
  }
}
