{# The twin of planner/ends.py. `ends` is an array of vec2u. #}
const FIRST = {{ ends.first }}u;
const LAST = {{ ends.last }}u;
const TOKEN_QUADS = K_QUADS + V_QUADS;

fn float_quad(at: u32) -> vec4f {
  return bitcast<vec4f>(vec4u(ends[at], ends[at + 1u]));
}

fn half_quad(words: vec2u) -> vec4f {
  return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn end_start(batch: u32, kv_head: u32, position: u32) -> u32 {
  let slot = select(FIRST + position % LAST, position, position < FIRST);
  return KV_HEADS * 4u * TOKEN_QUADS + ((batch * KV_HEADS + kv_head) * (FIRST + LAST) + slot) * {{ ends.token_bytes // 8 }}u;
}

// A run's early queries need tokens that the last slots no longer hold at its end. Those spill into `queries`,
// after the queries, from LAST positions before the run.
fn spill_start(batch: u32, kv_head: u32, position: u32) -> u32 {
  let token = (batch * KV_HEADS + kv_head) * params.tokens + position + LAST - rows[batch].kv_start;
  return params.spill + token * TOKEN_QUADS;
}

fn is_spilled(row: Row, position: u32) -> bool {
  return position >= FIRST && position + LAST < row.kv_len;
}

{% for side, format, quads_before, units_before in (("k", ends.k, 0, 0), ("v", ends.v, ends.k.quads, ends.k.code_bytes // 8)) %}
// The channels' means, and their scales.
fn {{ side }}_calibration(kv_head: u32, thread: u32) -> mat2x4f {
  let at = kv_head * 4u * TOKEN_QUADS + {{ 4 * quads_before }}u + 2u * min(thread, {{ format.quads - 1 }}u);
  let inside = thread < {{ format.quads }}u;
  return mat2x4f(select(vec4f(), float_quad(at), inside), float_quad(at + {{ 2 * format.quads }}u));
}

fn {{ side }}_end_at(batch: u32, kv_head: u32, position: u32, quad: u32) -> u32 {
  return end_start(batch, kv_head, position) + {{ units_before }}u + quad * {{ format.bits // 16 }}u;
}

fn {{ side }}_spill_at(batch: u32, kv_head: u32, position: u32, quad: u32) -> u32 {
  return spill_start(batch, kv_head, position) + {{ quads_before }}u + quad;
}

fn {{ side }}_end(at: u32) -> vec4f {
  return {{ "float_quad(at)" if format.bits == 32 else "half_quad(ends[at])" }};
}

{% endfor %}
