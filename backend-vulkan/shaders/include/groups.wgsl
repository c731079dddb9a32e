// The table `groups`. Whatever it holds, a group lies within so many `rows`.

// The first row of a group, and the end of its padding.
fn group_rows(group: u32, rows: u32) -> vec2u {
  let start = min(groups_int(group, 0), rows) / GROUP_ALIGNMENT * GROUP_ALIGNMENT;
  return vec2(start, start + round_up(min(groups_int(group, 1), rows - start), GROUP_ALIGNMENT));
}

// The last group that starts at or before a row.
fn group_of(row: u32) -> u32 {
  var low = 0u;
  for (var high = p.groups.shape.z; high - low > 1;) {
    let middle = (low + high) / 2;
    if groups_int(middle, 0) <= row { low = middle; } else { high = middle; }
  }
  return low;
}

fn is_spare(row: u32) -> bool {
  return has(p.groups) && row >= group_rows(p.groups.shape.z - 1, SIGN).y;
}
