{% from "formats/codebook.wgsl" import lookup, packer %}
{% macro reader(side, format) %}
{{ lookup(side, format) }}
fn {{ side }}_scale(row: u32) -> f32 {
  let pair = {{ side }}[scale_plane({{ format.pieces }}u) + row / 2u];
  return bitcast<f32>((pair >> (row % 2u * 16u)) << 16u);
}
{% endmacro %}

{% macro writer(side, format) %}
{{ packer(side, format) }}
// This thread's part of <row, levels> and <levels, levels>, were the row coded at this gain.
fn {{ side }}_fit(sizes: vec4f, gain: f32) -> vec2f {
  var levels = vec4f({{ format.magnitudes[0]|f32 }});
  {% for threshold in format.thresholds %}
  levels = select(levels, vec4f({{ format.magnitudes[loop.index]|f32 }}), sizes * gain > vec4f({{ threshold|f32 }}));
  {% endfor %}
  return vec2f(dot(sizes, levels), dot(levels, levels));
}

fn {{ side }}_store(row: u32, x: vec4f, thread: u32) {
  let norm = row_norm(x, thread);
  let unit = x * reciprocal(norm);
  let inside = f32(thread < {{ format.quads }}u);
  var best = vec3f(-1.0, 0.0, 0.0);  // squared cosine, overlap, gain
  {% for first, second in format.gains|batch(2) %}
  {
    let fits = row_sum(inside * vec4f({{ side }}_fit(abs(unit), {{ first|f32 }}), {{ side }}_fit(abs(unit), {{ second|f32 }})), thread);
    let cosines = fits.xz * fits.xz / fits.yw;
    best = select(best, vec3f(cosines.x, fits.x, {{ first|f32 }}), cosines.x > best.x);
    best = select(best, vec3f(cosines.y, fits.z, {{ second|f32 }}), cosines.y > best.x);
  }
  {% endfor %}
  {{ side }}_store_codes(row, unit * best.z, thread);
  if thread == 0u {
    // The other half of the word is another workgroup's.
    let scale = (bitcast<u32>(norm * reciprocal(best.y)) + 0x8000u) >> 16u;
    let word = scale_plane({{ format.pieces }}u) + row / 2u;
    let shift = row % 2u * 16u;
    atomicAnd(&{{ side }}[word], ~(0xffffu << shift));
    atomicOr(&{{ side }}[word], scale << shift);
  }
}
{% endmacro %}
