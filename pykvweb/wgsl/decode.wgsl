// Attention for a single query token. One workgroup owns one split of one kv head's keys, for every query head
// that shares them, so each K and V row leaves memory once. {{ tile.lanes }} lanes share a key; a thread keeps
// {{ tile.pieces }} piece(s) of {{ tile.heads }} query head(s) in registers and takes four keys a step.
// Workgroup memory: {{ tile.scratch * 16 }} bytes.
{% import "lanes/subgroup.wgsl" if subgroups else "lanes/workgroup.wgsl" as lanes %}
{% import "lanes/workgroup.wgsl" as workgroup %}
{% set heads = range(tile.heads) %}
{% set pieces = range(tile.pieces) %}
{% set keys = range(4) %}
{% include "attend.wgsl" %}

const THREADS = {{ tile.threads }}u;
const LANES = {{ tile.lanes }}u;
const TEAM = {{ tile.team }}u;  // threads on one key: LANES for each set of heads
const TEAMS = THREADS / TEAM;
const STEP = 4u * TEAMS;

var<workgroup> scratch: array<vec4f, {{ tile.scratch }}>;

{{ lanes.fold("sum_lanes", "sum", tile.heads, tile.lanes, 1, subgroup_min) }}
{{ workgroup.fold("max_teams", "max", 1, tile.threads // tile.team, tile.team) }}
{{ workgroup.fold("sum_teams", "sum", 1, tile.threads // tile.team, tile.team) }}
// One chain of multiply-adds; dot() would add a multiply and an add to each four.
fn add_dot(total: f32, a: mat2x4f, b: mat2x4f) -> f32 {
  return total{% for i in range(8) %} + a[{{ i // 4 }}][{{ i % 4 }}] * b[{{ i // 4 }}][{{ i % 4 }}]{% endfor %};
}

fn query_piece(token: u32, head: u32, piece: u32) -> mat2x4f {
  if piece >= K_PIECES {
    return mat2x4f();
  }
  return queries[(token * Q_HEADS + head) * K_PIECES + piece];
}

fn key_rows(batch: u32, kv_head: u32, keys: vec4u, end: u32) -> vec4u {
  return vec4u({% for t in keys %}key_row(batch, kv_head, keys[{{ t }}], end){{ ", " if not loop.last }}{% endfor %});
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, {{ lanes.builtins() }}) {
{{ lanes.enter() }}
  let kv_head = group.x % KV_HEADS;
  let split = group.x / KV_HEADS;
  let token = group.y;
  let batch = group.z;
  if token >= rows[batch].q_new {
    return;
  }
  let span = split_span(batch, token, token, split, STEP);
  if span.x == span.y {
    for (var head = thread; head < GROUP; head += THREADS) {
      partials[partial_start(batch, token, kv_head * GROUP + head, split) + V_QUADS] = vec4f(FLOOR, 0.0, 0.0, 0.0);
    }
    return;
  }
  k_setup(thread);
  v_setup(thread);

  let lane = thread % LANES;
  let first_head = thread % TEAM / LANES * {{ tile.heads }}u;
  let heads = kv_head * GROUP + min(first_head + vec4u(0u, 1u, 2u, 3u), vec4u(GROUP - 1u));
  let offsets = thread / TEAM + TEAMS * vec4u(0u, 1u, 2u, 3u);
  {% for h in heads %}
  {% for p in pieces %}
  let q{{ h }}_{{ p }} = query_piece(batch * params.tokens + token, heads[{{ h }}], lane + {{ p }}u * LANES);
  var out{{ h }}_{{ p }} = mat2x4f();
  {% endfor %}
  {% endfor %}
  var peaks = vec4f(FLOOR);  // one for each head, like the totals
  var totals = vec4f();

  // Loads run half a step ahead of their use: V's during the scores, the next K's during the weighted sum.
  var at = key_rows(batch, kv_head, span.x + offsets, span.y);
  {% for t in keys %}
  {% for p in pieces %}
  var k{{ t }}_{{ p }} = k_codes(at[{{ t }}], lane + {{ p }}u * LANES);
  {% endfor %}
  {% endfor %}
  workgroupBarrier();

  for (var first = span.x; first < span.y; first += STEP) {
    let next = key_rows(batch, kv_head, first + STEP + offsets, span.y);
    let k_factors = vec4f(k_factor(at.x), k_factor(at.y), k_factor(at.z), k_factor(at.w));
    let v_factors = vec4f(v_factor(at.x), v_factor(at.y), v_factor(at.z), v_factor(at.w));
    {% for t in keys %}
    {% for p in pieces %}
    let v{{ t }}_{{ p }} = v_codes(at[{{ t }}], lane + {{ p }}u * LANES);
    {% endfor %}
    {% endfor %}

    var dots = array<vec4f, {{ tile.heads }}>();
    {% for t in keys %}
    {% for p in pieces %}
    {
      let key = k_values(k{{ t }}_{{ p }}, true);  // an absent key's score is replaced
      {% for h in heads %}
      dots[{{ h }}][{{ t }}] = add_dot(dots[{{ h }}][{{ t }}], q{{ h }}_{{ p }}, key);
      {% endfor %}
      k{{ t }}_{{ p }} = k_codes(next[{{ t }}], lane + {{ p }}u * LANES);
    }
    {% endfor %}
    {% endfor %}
    dots = sum_lanes(dots, thread, subgroup_size);

    {% for h in heads %}
    var weights{{ h }}: vec4f;
    {
      let scores = adjust(dots[{{ h }}] * k_factors, at != vec4u(ABSENT), batch, vec4u(token), vec4u(heads[{{ h }}]), first + offsets);
      let peak = max(peaks[{{ h }}], max(max(scores.x, scores.y), max(scores.z, scores.w)));
      let fade = exp(peaks[{{ h }}] - peak);
      let weights = exp(scores - peak);
      peaks[{{ h }}] = peak;
      totals[{{ h }}] = totals[{{ h }}] * fade + weights.x + weights.y + weights.z + weights.w;
      weights{{ h }} = weights * v_factors;
      {% for p in pieces %}
      out{{ h }}_{{ p }} *= fade;
      {% endfor %}
    }
    {% endfor %}

    {% for t in keys %}
    {% for p in pieces %}
    {
      let value = v_values(v{{ t }}_{{ p }}, at[{{ t }}] != ABSENT);
      {% for h in heads %}
      out{{ h }}_{{ p }} += value * weights{{ h }}[{{ t }}];
      {% endfor %}
    }
    {% endfor %}
    {% endfor %}
    at = next;
  }

  // Each team has its own running softmax. Bring them to one maximum, then add them up a head at a time.
  let peak = max_teams(array(peaks), thread, 0u)[0];
  let fades = exp(peaks - peak);
  let total = sum_teams(array(totals * fades), thread, 0u)[0];
  {% for h in heads %}
  workgroupBarrier();
  {% for p in pieces %}
  scratch[{{ 2 * p }}u * THREADS + thread] = out{{ h }}_{{ p }}[0] * fades[{{ h }}];
  scratch[{{ 2 * p + 1 }}u * THREADS + thread] = out{{ h }}_{{ p }}[1] * fades[{{ h }}];
  {% endfor %}
  workgroupBarrier();
  if first_head + {{ h }}u < GROUP {
    let start = partial_start(batch, token, heads[{{ h }}], split);
    for (var part = thread / TEAM; part < {{ 2 * tile.pieces }}u; part += TEAMS) {
      var sum = vec4f();
      for (var team = 0u; team < TEAMS; team++) {
        sum += scratch[part * THREADS + team * TEAM + thread % TEAM];
      }
      let quad = 2u * (lane + part / 2u * LANES) + part % 2u;
      if quad < V_QUADS {
        partials[start + quad] = sum;
      }
    }
    if thread < TEAM && lane == 0u {
      partials[start + V_QUADS] = vec4f(peak[{{ h }}], total[{{ h }}], 0.0, 0.0);
    }
  }
  {% endfor %}
}
