"""Draws docs/decode.svg: python scripts/chart.py bench.json > docs/decode.svg, from `pykvweb bench --json`."""

import json
import math
import sys
from pathlib import Path

COLOURS = {"f16": "#1f77b4", "q8": "#2ca02c", "q4": "#d62728"}


def x(tokens: int) -> float:
    return 60 + 88 * math.log2(tokens / 1024)


def y(microseconds: float) -> float:
    return 290 - 125 * math.log10(microseconds / 10)


def text(left: float, top: float, words: str, anchor: str = "start", colour: str = "#333") -> str:
    return f'<text x="{left:.0f}" y="{top:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def main() -> None:
    cases = [case for case in json.loads(Path(sys.argv[1]).read_text())["cases"] if case["kind"] == "decode"]
    parts = ['<rect width="660" height="330" fill="white"/>', text(10, 20, "Microseconds to decode one layer")]
    for time in (10, 30, 100, 300, 1000):
        parts += [f'<path d="M60 {y(time):.0f}H500" stroke="#ddd"/>', text(52, y(time) + 4, str(time), "end")]
    parts += [text(x(n), 312, f"{n // 1024}K tokens", "middle") for n in sorted({case["length"] for case in cases})]
    for i, (format, colour) in enumerate(COLOURS.items()):
        own = [case for case in cases if case["format"] == format]
        for name, dashes, rows, top in (("pykvweb", "none", own, 196), ("onnxruntime-web", "5 4", None, 36)):
            times = [row["microseconds"] for row in rows or [case["peer"] for case in own]]
            points = " ".join(f"{x(case['length']):.0f},{y(time):.0f}" for case, time in zip(own, times, strict=True))
            line = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
            parts += [
                f'<polyline points="{points}" {line}/>',
                text(510, top + 16 * i, f"{name} {format}", colour=colour),
            ]
    print('<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 660 330" font-family="sans-serif" font-size="13">')
    print(*parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
