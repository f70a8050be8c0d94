// exp overflows for a very negative x, so it only ever sees -|x|.
fn silu(x: vec4f) -> vec4f {
  let e = exp(-abs(x));
  return x * select(vec4f(1.0), e, x < vec4f()) / (1.0 + e);
}
