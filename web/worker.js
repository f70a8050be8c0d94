// Starts Pyodide, installs the wheels, and awaits one Python function: entry(argument, emit), text in and text out.

import { loadPyodide } from "./pyodide/pyodide.mjs";

const emit = (kind, text) => postMessage({ kind, text });

async function bytes(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url}: HTTP ${response.status}`);
  return response.arrayBuffer();
}

onmessage = async ({ data: { wheels, env, entry, argument } }) => {
  try {
    const note = (line) => emit("note", line);
    const [pyodide, ...archives] = await Promise.all([loadPyodide({ env, stdout: note, stderr: note }), ...wheels.map(bytes)]);
    const extractDir = pyodide.runPython("import site; site.getsitepackages()[0]");
    for (const archive of archives) pyodide.unpackArchive(archive, "wheel", { extractDir });
    const globals = pyodide.toPy({ entry, argument, emit });
    const call = "import pkgutil; await pkgutil.resolve_name(entry)(argument, emit)";
    postMessage({ reply: await pyodide.runPythonAsync(call, { globals }) });
  } catch (error) {
    postMessage({ crash: String(error.message ?? error) });
  }
};
