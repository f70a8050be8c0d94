"""What each command does with its arguments. Each gives a JSON document, and the same as text."""

import sys
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from pykvweb import checks, jobs, pins
from pykvweb.caps import Caps
from pykvweb.cli import assets, driver
from pykvweb.formats import FormatChoice, format_names
from pykvweb.host import Folder, open_source
from pykvweb.layouts import Contiguous, Layout, Paged, Ring
from pykvweb.measure.bench import Settings
from pykvweb.measure.report import report
from pykvweb.planner import plan as make_plan

Output = tuple[dict[str, Any], str]


def _format(text: str) -> FormatChoice:
    """One name, or K's and V's with a comma between."""
    k_name, v_name = format_names(tuple(text.split(",")) if "," in text else text)
    return k_name if k_name == v_name else (k_name, v_name)


class Printer:
    """Streams the answer to stdout, unless JSON is to go there. Notes go to stderr."""

    def __init__(self, args: Namespace) -> None:
        self._stream = not args.json
        self.mid_line = False

    def __call__(self, kind: str, text: str) -> None:
        if kind != "text":
            print(text, file=sys.stderr, flush=True)
        elif self._stream and text:
            print(text, end="", flush=True)
            self.mid_line = True


async def generate(args: Namespace, emit: jobs.Emit) -> Output:
    options = {
        "prompt": args.prompt,
        "model": args.model,
        "format": _format(args.format),
        "capacity": None if args.capacity is None else checks.integer("--capacity", args.capacity),
        "max_tokens": checks.integer("--max-tokens", args.max_tokens, 0),
        "temperature": checks.number("--temperature", args.temperature, 0),
        "seed": args.seed,
        "baseline": args.baseline,
    }
    source = open_source(args.model)
    if args.backend == "native":
        result = await jobs.run("generate", options, emit)
    elif isinstance(source, Folder):
        files = await driver.model_files(source, "model/")
        result = await driver.run_job("generate", lambda url: options | {"model": f"{url}model"}, emit, files)
    else:
        result = await driver.run_job("generate", lambda url: options, emit, {})
    return {"model": args.model, **result}, ""


async def bench(args: Namespace, emit: jobs.Emit) -> Output:
    names = ("q_heads", "kv_heads", "head_dim", "formats", "decode", "prefill", "repeats", "page_size", "window")
    settings = Settings(**{name: value for name in names if (value := getattr(args, name)) is not None})
    options = asdict(settings) | {"baseline": args.baseline}
    if args.backend == "native":
        result = await jobs.run("bench", options, emit)
    elif args.no_peer:
        result = await driver.run_job("bench", lambda url: options, emit, {})
    else:
        files = driver.folder_files("peer/", assets.package(pins.ONNXRUNTIME))
        result = await driver.run_job("bench", lambda url: options | {"peer_url": f"{url}peer/"}, emit, files)
    return result, report(result)


async def plan(args: Namespace, emit: jobs.Emit) -> Output:
    layouts: dict[str, Layout] = {
        "contiguous": Contiguous(),
        "paged": Paged(args.page_size),
        "ring": Ring() if args.window is None else Ring(args.window),
    }
    names = ("q_heads", "kv_heads", "head_dim", "v_head_dim", "q_len", "capacity", "batch", "window")
    made = make_plan(
        **{name: getattr(args, name) for name in names},
        format=_format(args.format),
        layout=layouts[args.layout],
        caps=Caps(subgroups=args.subgroups),
    )
    fields = ("route", "refused", "cache_bytes", "workspace_bytes", "workspace", "chunk", "splits", "segments")
    return {name: getattr(made, name) for name in fields}, made.explain()
