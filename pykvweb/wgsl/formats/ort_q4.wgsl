{% from "formats/codebook.wgsl" import loader, packer %}
{% macro reader(side, format) %}
{{ loader(side, format) }}
// In workgroup memory, 16 levels lie in 16 banks: no two lookups conflict.
var<workgroup> {{ side }}_levels: array<f32, 16>;

fn {{ side }}_setup(thread: u32) {
  if thread == 0u {
    {{ side }}_levels = array({{ format.levels|map("f32")|join(", ") }});
  }
}

fn {{ side }}_values(codes: u32, present: bool) -> mat2x4f {
  return mat2x4f(
  {% for i in range(8) %}
    {{ side }}_levels[(codes >> {{ 4 * i }}u) & 15u],
  {% endfor %}
  );
}

fn {{ side }}_scale(row: u32) -> f32 {
  return bitcast<f32>({{ side }}[scale_plane({{ format.pieces }}u) + row]);
}
{% endmacro %}

{% macro writer(side, format) %}
{{ packer(side, format) }}
fn {{ side }}_store(row: u32, x: vec4f, thread: u32) {
  let norm = row_norm(x, thread);
  // A code is the number of boundaries strictly below the value.
  var codes = vec4u();
  {% for boundary in format.boundaries %}
  codes += vec4u(x * reciprocal(norm) > vec4f({{ boundary|f32 }}));
  {% endfor %}
  {{ side }}_store_codes(row, codes, thread);
  if thread == 0u {
    atomicStore(&{{ side }}[scale_plane({{ format.pieces }}u) + row], bitcast<u32>(norm));
  }
}
{% endmacro %}
