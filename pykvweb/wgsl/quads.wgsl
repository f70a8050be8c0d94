{# For kernels whose workgroup holds one row, four channels (a quad) to a thread. Needs QUADS. #}
var<workgroup> quads: array<vec4f, QUADS>;

fn share(x: vec4f, thread: u32) {
  workgroupBarrier();
  if thread < QUADS {
    quads[thread] = x;
  }
  workgroupBarrier();
}

fn row_sum(x: vec4f, thread: u32) -> vec4f {
  share(x, thread);
  var total = vec4f();
  for (var i = 0u; i < QUADS; i++) {
    total += quads[i];
  }
  return total;
}

fn row_peak(x: vec4f, thread: u32) -> f32 {
  share(abs(x), thread);
  var peak = vec4f();
  for (var i = 0u; i < QUADS; i++) {
    peak = max(peak, quads[i]);
  }
  return max(max(peak.x, peak.y), max(peak.z, peak.w));
}

// 0 for a zero or subnormal x, whose reciprocal would be infinite.
fn reciprocal(x: f32) -> f32 {
  return select(0.0, 1.0 / max(x, 0x1p-126f), x >= 0x1p-126f);
}

// Summed at three magnitudes at once, so that one of the sums has neither overflowed nor vanished.
fn row_norm(x: vec4f, thread: u32) -> f32 {
  let small = min(abs(x), vec4f(0x1p-20f)) * 0x1p70f;
  let middle = min(abs(x), vec4f(0x1p50f));
  let large = x * 0x1p-70f;
  let norms = sqrt(row_sum(vec4f(dot(small, small), dot(middle, middle), dot(large, large), 0.0), thread));
  return select(select(norms.y, norms.z * 0x1p70f, norms.y > 0x1p40f), norms.x * 0x1p-70f, norms.y < 0x1p-30f);
}
