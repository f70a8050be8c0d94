{# What the 4-bit formats share: the table of levels, and the packing of codes, low nibble first. #}
{% macro lookup(side, format) %}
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
{% endmacro %}

{% macro packer(side, format) %}
// A code is the number of boundaries strictly below the value.
fn {{ side }}_store_codes(row: u32, x: vec4f, thread: u32) {
  var codes = vec4u();
  {% for boundary in format.boundaries %}
  codes += vec4u(x > vec4f({{ boundary|f32 }}));
  {% endfor %}
  share(vec4f(f32(dot(codes, vec4u(1u, 0x10u, 0x100u, 0x1000u)))), thread);
  if thread < {{ format.pieces }}u {
    let word = u32(quads[2u * thread].x) | (u32(quads[2u * thread + 1u].x) << 16u);
    atomicStore(&{{ side }}[row * {{ format.pieces }}u + thread], word);
  }
}
{% endmacro %}
