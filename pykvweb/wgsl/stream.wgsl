// Reads a buffer once at full width: to copy it, or only to measure how fast that can be done. Workgroups stride
// over it together, and take no workgroup memory.
@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) at: vec3u, @builtin(num_workgroups) grid: vec3u) {
  var sum = vec4u();
  for (var i = at.x; i < params.count; i += grid.x * 256u) {
    {% if copy %}
    out[i] = input[i];
    {% else %}
    sum += input[i];
    {% endif %}
  }
  {% if not copy %}
  out[at.x] = sum;
  {% endif %}
}
