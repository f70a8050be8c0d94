{# The twin of formats/rotation.py, on a row held as in quads.wgsl. Defines SIDE_rotate and SIDE_unrotate. #}
{% macro rotation(side, map) %}
{% if map %}
fn {{ side }}_flip(x: vec4f, thread: u32) -> vec4f {
  var words = array({{ map.flip_words|join("u, ") }}u);
  let bits = words[min(thread, {{ map.size // 4 - 1 }}u) / 8u] >> (thread % 8u * 4u);
  return select(x, -x, (vec4u(bits) & vec4u(1u, 2u, 4u, 8u)) != vec4u());
}

// Two butterflies within the quad, then a plain product across quads: more additions, but one exchange.
fn {{ side }}_mix(x: vec4f, thread: u32) -> vec4f {
  const BLOCK = {{ map.block // 4 }}u;
  const BLOCKS = {{ map.blocks }}u;
  var hartley = array({{ map.hartley|map("f32")|join(", ") }});
  let scaled = x * {{ (map.size ** -0.5)|f32 }};
  let pairs = scaled.xxzz + scaled.yyww * vec4f(1.0, -1.0, 1.0, -1.0);
  share(vec4f(pairs.xy + pairs.zw, pairs.xy - pairs.zw), thread);
  var mixed = vec4f();
  for (var block = 0u; block < BLOCKS; block++) {
    let weight = hartley[block * (thread / BLOCK) % BLOCKS];
    for (var i = 0u; i < BLOCK; i++) {
      mixed += quads[block * BLOCK + i] * select(weight, -weight, countOneBits(i & thread) % 2u == 1u);
    }
  }
  return select(vec4f(), mixed, thread < BLOCKS * BLOCK);
}

fn {{ side }}_rotate(x: vec4f, thread: u32) -> vec4f { return {{ side }}_mix({{ side }}_flip(x, thread), thread); }
fn {{ side }}_unrotate(x: vec4f, thread: u32) -> vec4f { return {{ side }}_flip({{ side }}_mix(x, thread), thread); }
{% else %}
fn {{ side }}_rotate(x: vec4f, thread: u32) -> vec4f { return x; }
fn {{ side }}_unrotate(x: vec4f, thread: u32) -> vec4f { return x; }
{% endif %}
{% endmacro %}
