// Runs one GroupQueryAttention node in onnxruntime-web, with its cache on the GPU, and times its compute passes.

export async function openPeer(url, Gpu) {
  const ort = await import(`${url}ort.jspi.min.mjs`);
  ort.env.wasm.wasmPaths = url;
  ort.env.wasm.numThreads = 1;
  ort.env.logLevel = "error";
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  ort.env.webgpu.powerPreference = "high-performance";
  const half = adapter.features.has("shader-f16");
  const type = half ? "float16" : "float32";
  const itemBytes = half ? 2 : 4;

  async function start(model, { bits, tokens, past, caches, qWidth, kvWidth, cacheDims }) {
    const session = await ort.InferenceSession.create(model, {
      executionProviders: ["webgpu"],
      preferredOutputLocation: "gpu-buffer",
      logSeverityLevel: 3,
      extra: { "ep.webgpuexecutionprovider.kvCacheQuantizationBits": String(bits) },
    });
    const device = await ort.env.webgpu.device;
    const gpu = new Gpu(device);
    const buffers = [];
    const tensor = (dims) => {
      buffers.push(gpu.allocate(Math.ceil((dims.reduce((a, b) => a * b) * itemBytes) / 16) * 16, "peer"));
      return ort.Tensor.fromGpuBuffer(buffers.at(-1), { dataType: type, dims });
    };
    const [query, output] = [0, 1].map(() => tensor([1, tokens, qWidth]));
    const [key, value] = [0, 1].map(() => tensor([1, tokens, kvWidth]));
    const held = Array.from({ length: caches }, () => ({ key: tensor(cacheDims), value: tensor(cacheDims) }));
    const targets = { query: [query], key: [key], value: [value], past_key: held.map((c) => c.key), past_value: held.map((c) => c.value) };
    const lengths = {
      seqlens_k: new ort.Tensor("int32", [past + tokens - 1], [1]),
      total_sequence_length: new ort.Tensor("int32", [past + tokens], []),
    };
    // Past and present are one buffer, so nothing is copied. A version that ignored `bits` would refuse their shape.
    const run = ({ key: k, value: v }) =>
      session.run({ query, key, value, past_key: k, past_value: v, ...lengths }, { output, present_key: k, present_value: v });

    return {
      write: (name, proxy) => targets[name].forEach(({ gpuBuffer }) => gpu.writeFromPython(gpuBuffer, 0, proxy)),
      async output() {
        await run(held[0]);
        return gpu.read(output.gpuBuffer, 0, output.gpuBuffer.size);
      },
      // For each run, the sum of its passes. session.run's own 300 µs on the host are left out.
      async time(runs) {
        const starts = [];
        let opened = 0;
        const passes = await gpu.timePasses(2048, async (stamp) => {
          device.createCommandEncoder = (descriptor) => {
            const encoder = GPUDevice.prototype.createCommandEncoder.call(device, descriptor);
            encoder.beginComputePass = (pass) =>
              (opened++, GPUCommandEncoder.prototype.beginComputePass.call(encoder, { ...pass, timestampWrites: stamp() }));
            return encoder;
          };
          try {
            for (let i = 0; i < runs; i++) {
              starts.push(opened);
              await run(held[i % caches]);
            }
          } finally {
            delete device.createCommandEncoder;
          }
        });
        return starts.map((first, i) => passes.slice(first, starts[i + 1]).reduce((a, b) => a + b));
      },
      async close() {
        buffers.forEach((buffer) => buffer.destroy());
        await session.release();
      },
    };
  }
  return { half, version: ort.env.versions.web, start };
}
