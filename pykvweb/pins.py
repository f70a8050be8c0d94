"""The third-party parts that run in the browser, each at one version."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Package:
    """An npm package, and the files of it that are used."""

    name: str
    version: str
    sha512: str  # of its tarball, as npm writes it
    files: tuple[str, ...]
    site: str = "https://cdn.jsdelivr.net/npm/{name}@{version}"  # where its makers serve those files

    def url(self, file: str) -> str:
        return f"{self.site.format(name=self.name, version=self.version)}/{file}"


PYODIDE = Package(
    "pyodide",
    "314.0.8",
    "74Wq1kXOC+CCEzAfxuRAO701nAcCMLjf8NrwvWpu8S41dVMXwXmLQ05dYB+F4e46AdnGo0oq7YHSVUpHsoarLQ==",
    ("pyodide.mjs", "pyodide.asm.mjs", "pyodide.asm.wasm", "python_stdlib.zip", "pyodide-lock.json"),
    "https://cdn.jsdelivr.net/pyodide/v{version}/full",
)
TOKENIZERS = Package(
    "@huggingface/tokenizers",
    "0.2.0",
    "LidMHe1FpcSYH4vcSjXooda34pC0M8m1gmDOv7SQi6Iv+ib1zX7J3sHBCC9/3FPCkn2k1b55FneVqMRxrr99pg==",
    ("dist/tokenizers.min.mjs",),
)
ONNXRUNTIME = Package(
    "onnxruntime-web",
    "1.31.1",
    "5GeH+bWQ+HxM10z7erGlsWqryrwMbSvm/1tkIsKTT48g0fI19VXVVC435t4t7VsPdSQeS7NmuZPXrQ73k82URw==",
    ("dist/ort.jspi.min.mjs", "dist/ort-wasm-simd-threaded.jspi.mjs", "dist/ort-wasm-simd-threaded.jspi.wasm"),
)

# What pip fetches for Pyodide. Its own distribution has its own builds of the same three.
PYODIDE_TARGET = ("--platform", "pyemscripten_2026_0_wasm32", "--python-version", "3.14")
WHEELS = ("numpy==2.6.0rc1", "jinja2==3.1.6")
PURE_WHEEL = "markupsafe==3.0.3"  # it has no Pyodide wheel, so it is built without its C part
