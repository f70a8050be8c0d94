// Picks the next token and moves the row on, so that the next step needs nothing from the host. The largest of
// logit / temperature + Gumbel noise is a draw from the softmax. One workgroup owns one row of the batch, and takes
// 2 KiB of workgroup memory.
{% include "row.wgsl" %}

struct Sampling {
  temperature: f32,
  seed_low: u32,
  seed_high: u32,
}

struct Choice {
  score: f32,
  token: u32,
}

const THREADS = 256u;
const HISTORY = {{ history }}u;
const BROKEN = 0xffffffffu;  // a logit was NaN or infinite

var<workgroup> choices: array<Choice, THREADS>;

// Every bit of the input reaches every bit of the output.
fn scramble(seed: u32) -> u32 {
  var x = (seed ^ (seed >> 16u)) * 0x7feb352du;
  x = (x ^ (x >> 15u)) * 0x846ca68bu;
  return x ^ (x >> 16u);
}

fn gumbel(stream: u32, token: u32) -> f32 {
  let u = min((f32(scramble(stream + scramble(token))) + 0.5) * 0x1p-32f, 0x1.fffp-1f);
  // The winners have a small u, where log(1 - u) is too coarse.
  return -log(select(-log(1.0 - u), u + u * u * (0.5 + u / 3.0), u < 0.01));
}

// Ties go to the lower token.
fn better(a: Choice, b: Choice) -> Choice {
  if a.token != BROKEN && (b.token == BROKEN || b.score > a.score || (b.score == a.score && b.token < a.token)) {
    return b;
  }
  return a;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let batch = group.x;
  let position = rows[batch].kv_len;
  let settings = sampling[0];
  let stream = scramble(scramble(scramble(settings.seed_low) ^ settings.seed_high) + position);
  var best = Choice(-0x1.fffffep+127f, 0u);
  for (var token = thread; token < params.vocab; token += THREADS) {
    let bits = logits[batch * params.vocab + token];
    var score = bitcast<f32>(bits);
    if settings.temperature > 0.0 {
      score += settings.temperature * gumbel(stream, token);
    }
    best = better(best, Choice(score, select(token, BROKEN, (bits & 0x7f800000u) == 0x7f800000u)));
  }

  choices[thread] = best;
  workgroupBarrier();
  if thread < 16u {
    for (var i = thread + 16u; i < THREADS; i += 16u) {
      best = better(best, choices[i]);
    }
    choices[thread] = best;
  }
  storageBarrier();
  workgroupBarrier();
  if thread == 0u {
    for (var i = 1u; i < 16u; i++) {
      best = better(best, choices[i]);
    }
    ids[batch] = best.token;
    history[batch * HISTORY + position % HISTORY] = best.token;
    rows[batch] = Row(position, 1u, position + 1u, i32(position), 1u, rows[batch].exact_start);
  }
}
