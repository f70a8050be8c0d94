{# Threads that share a result ("lanes") combine their parts through workgroup memory. The kernel declares THREADS
   and `scratch`, with room for `count` vec4f a thread. subgroup.wgsl has the same three macros. #}
{% macro builtins() %}@builtin(local_invocation_index) thread: u32{% endmacro %}

{% macro enter() %}
  let subgroup_size = 0u;
{% endmacro %}

{% macro combine(operation, a, b) %}{{ "max(%s, %s)"|format(a, b) if operation == "max" else a ~ " + " ~ b }}{% endmacro %}

{# Defines `name`, which gives each of `lanes` threads, `stride` apart, the "sum" or "max" of all their vectors. #}
{% macro fold(name, operation, count, lanes, stride, subgroup_min=0) %}
fn {{ name }}(parts: array<vec4f, {{ count }}>, thread: u32, subgroup_size: u32) -> array<vec4f, {{ count }}> {
  var all = parts;
  {% if lanes > 1 %}
  workgroupBarrier();
  {% for i in range(count) %}
  scratch[{{ i }}u * THREADS + thread] = parts[{{ i }}];
  {% endfor %}
  workgroupBarrier();
  // Every lane combines in the same order, so all of them get the same bits.
  let first = thread & ~{{ (lanes - 1) * stride }}u;
  {% for i in range(count) %}
  all[{{ i }}] = scratch[{{ i }}u * THREADS + first];
  {% endfor %}
  for (var lane = 1u; lane < {{ lanes }}u; lane++) {
    {% for i in range(count) %}
    all[{{ i }}] = {{ combine(operation, "all[%d]" % i, "scratch[%du * THREADS + first + lane * %du]" % (i, stride)) }};
    {% endfor %}
  }
  {% endif %}
  return all;
}
{% endmacro %}
