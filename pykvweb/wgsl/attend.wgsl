{# What the attention kernels share: reading the cache, which keys a query sees, and where partial results go. #}
{% import k_format.template as k_code %}
{% import v_format.template as v_code %}
{% set bound = kernel.bindings|map(attribute="name")|list %}
{% include "cache.wgsl" %}

{% include "scores.wgsl" %}

const GROUP = Q_HEADS / KV_HEADS;
const K_PIECES = {{ k_format.pieces }}u;
const V_PIECES = {{ v_format.pieces }}u;
const V_QUADS = 2u * V_PIECES;

{% for side, format, code in (("k", k_format, k_code), ("v", v_format, v_code)) if side in bound %}
{{ code.reader(side, format) }}
// Loads have no branch around them, which would make each wait for the last. A piece past the row's end repeats
// the last one, against zeros in the query. An ABSENT row loads row 0, which may hold anything.
fn {{ side }}_codes(row: u32, piece: u32) -> {{ format.piece_type }} {
  return {{ side }}[select(row, 0u, row == ABSENT) * {{ side|upper }}_PIECES + min(piece, {{ side|upper }}_PIECES - 1u)];
}

fn {{ side }}_factor(row: u32) -> f32 {
  return select({{ side }}_scale(select(row, 0u, row == ABSENT)), 0.0, row == ABSENT);
}

{% endfor %}
// The keys that one split reads for a run of queries: first, and one past the last. Keys that none of the queries
// can see are left out before the rest are shared among the splits, in whole steps.
fn split_span(batch: u32, first_token: u32, last_token: u32, split: u32, step: u32) -> vec2u {
  let row = rows[batch];
  let segment = segment_span(batch);
  let first = max(max(row.q_start + i32(first_token) - i32(params.behind), segment.x), 0);
  let end = max(min(min(row.q_start + i32(last_token + params.ahead) + 1, segment.y), i32(row.kv_len)), first);
  let size = (u32(end - first) + params.splits * step - 1u) / (params.splits * step) * step;
  return min(u32(first) + vec2u(split, split + 1u) * size, vec2u(u32(end)));
}

fn key_row(batch: u32, kv_head: u32, position: u32, end: u32) -> u32 {
  return select(ABSENT, row_index(batch, kv_head, min(position, end - 1u)), position < end);
}

{% if softcap %}
// tanh is NaN past 44 on some GPUs, and loose near 0 on others.
fn soft_cap(scores: vec4f) -> vec4f {
  let x = clamp(scores / params.softcap, vec4f(-10.0), vec4f(10.0));
  let xx = x * x;
  let series = x + x * xx * (-1.0 / 3.0 + xx * (2.0 / 15.0 + xx * (-17.0 / 315.0 + xx * (62.0 / 2835.0))));
  return params.softcap * select(1.0 - 2.0 / (exp(2.0 * x) + 1.0), series, xx < vec4f(0.09));
}
{% else %}
fn soft_cap(scores: vec4f) -> vec4f { return scores; }
{% endif %}

// Softcap, then bias, then the mask, for four (token, head, key) triples.
fn adjust(raw: vec4f, visible: vec4<bool>, batch: u32, token: vec4u, head: vec4u, key: vec4u) -> vec4f {
  var scores = soft_cap(raw);
  {% if bias %}
  let index = batch * params.bias_batch + head * params.bias_head + token * params.bias_token + key * params.bias_key;
  let at = select(vec4u(), index, visible);
  let bits = vec4u(bias[at.x], bias[at.y], bias[at.z], bias[at.w]);
  let masked = bits == vec4u(0xff800000u);
  let added = max(scores + bitcast<vec4f>(select(bits, vec4u(), masked)), vec4f(FLOOR));
  scores = select(added, vec4f(MASKED), masked);
  {% endif %}
  return select(vec4f(MASKED), scores, visible);
}

// A partial result is V_QUADS quads of weighted values, then (largest score, sum of weights).
fn partial_start(batch: u32, token: u32, head: u32, split: u32) -> u32 {
  let query = (batch * params.tokens + token) * Q_HEADS + head;
  return (query * params.all_splits + params.first_split + split) * (V_QUADS + 1u);
}
