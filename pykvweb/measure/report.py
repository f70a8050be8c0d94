"""The benchmark's result as a table."""

from typing import Any


def report(result: dict[str, Any]) -> str:
    table = [["case", "tokens", "format", "route", "us", "floor us", "TFLOP/s", "peer us", "speed-up"]]
    notes = []
    for case in result["cases"]:
        peer = case.get("peer", {})
        figures = [case["microseconds"], case.get("floor_microseconds"), case.get("tflops"), peer.get("microseconds")]
        cells = [case["kind"], str(case["length"]), case["format"], case["route"]]
        cells += ["-" if figure is None else f"{figure:,.1f}" for figure in figures]
        table.append([*cells, f"{case['speedup']:.1f}x" if "speedup" in case else "-"])
        if "skipped" in peer:
            notes.append(f"peer not timed for {case['kind']} {case['length']} {case['format']}: {peer['skipped']}")
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    heading = [
        f"{result['adapter']} ({result['backend']}{', software' if result['software'] else ''}), "
        f"reads {result['bandwidth_gb_per_second']:,.1f} GB/s",
        f"{result['q_heads']} query heads, {result['kv_heads']} kv heads, size {result['head_dim']}; "
        + "".join(f"{name.replace('_', ' ')} {result[name]}; " for name in ("page_size", "window") if result[name])
        + f"peer: {result['peer'] or 'none'}",
    ]
    lines = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in table]
    return "\n".join([*heading, "", *lines, *notes])
