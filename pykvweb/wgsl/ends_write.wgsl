{# For prepare.wgsl: keeps a new token's exact copy. Defines SIDE_keep. #}
{% for side, format in (("k", ends.k), ("v", ends.v)) %}
fn {{ side }}_keep(batch: u32, kv_head: u32, position: u32, x: vec4f, quad: u32) {
  let row = rows[batch];
  if quad >= {{ format.quads }}u {
    return;
  }
  {% if format.bits == 32 %}
  let rounded = x;
  {% else %}
  let limited = clamp(x, vec4f(-{{ format.largest|f32 }}), vec4f({{ format.largest|f32 }}));
  let words = vec2u(pack2x16float(limited.xy), pack2x16float(limited.zw));
  let rounded = half_quad(words);
  {% endif %}
  if is_spilled(row, position) {
    {% if q_heads %}
    queries[{{ side }}_spill_at(batch, kv_head, position, quad)] = rounded;
    {% endif %}
    return;
  }
  let at = {{ side }}_end_at(batch, kv_head, position, quad);
  {% if q_heads %}
  // This thread alone writes the slot, so it can first save the token that was there before the run.
  let back = ((position - row.kv_start) / LAST + 1u) * LAST;
  if row.kv_new > 1u && position >= back + FIRST {
    queries[{{ side }}_spill_at(batch, kv_head, position - back, quad)] = {{ side }}_end(at);
  }
  {% endif %}
  {% if format.bits == 32 %}
  ends[at] = bitcast<vec2u>(x.xy);
  ends[at + 1u] = bitcast<vec2u>(x.zw);
  {% else %}
  ends[at] = words;
  {% endif %}
}

{% endfor %}
