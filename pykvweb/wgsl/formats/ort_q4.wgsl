{% from "formats/codebook.wgsl" import lookup, packer %}
{% macro reader(side, format) %}
{{ lookup(side, format) }}
fn {{ side }}_scale(row: u32) -> f32 {
  return bitcast<f32>({{ side }}[scale_plane({{ format.pieces }}u) + row]);
}
{% endmacro %}

{% macro writer(side, format) %}
{{ packer(side, format) }}
fn {{ side }}_store(row: u32, x: vec4f, thread: u32) {
  let norm = row_norm(x, thread);
  {{ side }}_store_codes(row, x * reciprocal(norm), thread);
  if thread == 0u {
    atomicStore(&{{ side }}[scale_plane({{ format.pieces }}u) + row], bitcast<u32>(norm));
  }
}
{% endmacro %}
