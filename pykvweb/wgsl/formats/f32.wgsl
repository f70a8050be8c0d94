{# A format has two macros, each given the side ("k" or "v", also the binding's name) and the Python format.
   reader defines SIDE_setup(thread) and SIDE_load(row, piece), and SIDE_values(codes, present) and SIDE_scale(row),
   whose product is that piece.
   Codes that are not `present` may be any bits and must give finite values: a weight of 0 would not hide a NaN.
   writer defines SIDE_store(row, quad, thread), which every thread of the workgroup calls with its four channels. #}
{% macro reader(side, format) %}
fn {{ side }}_load(row: u32, piece: u32) -> mat2x4f { return {{ side }}[row * {{ format.pieces }}u + piece]; }
fn {{ side }}_setup(thread: u32) {}
fn {{ side }}_scale(row: u32) -> f32 { return 1.0; }
fn {{ side }}_values(codes: mat2x4f, present: bool) -> mat2x4f {
  return mat2x4f(select(vec4f(), codes[0], present), select(vec4f(), codes[1], present));
}
{% endmacro %}

{% macro writer(side, format) %}
fn {{ side }}_store(row: u32, x: vec4f, thread: u32) {
  if thread < {{ format.quads }}u {
    let words = bitcast<vec4u>(x);
    {% for i in range(4) %}
    atomicStore(&{{ side }}[row * {{ format.padded }}u + thread * 4u + {{ i }}u], words[{{ i }}]);
    {% endfor %}
  }
}
{% endmacro %}
