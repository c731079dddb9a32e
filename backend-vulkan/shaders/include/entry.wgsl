// Launches `$`. A grid may have as few as 65,535 blocks along an axis, so they come in rows.
@compute @workgroup_size(THREADS)
fn main_$(
  @builtin(workgroup_id) at: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) own: u32,
) {
  block = at.y * grid.x + at.x;
  thread = own;
  if block < p.blocks { $(); }
}
