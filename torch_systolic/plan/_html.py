"""A report as one web page, which loads nothing and runs no script. All text passes through `_element`."""

import html
import math

from torch_systolic._host.formatting import size
from torch_systolic.plan import _sections
from torch_systolic.plan._findings import Findings

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #5d6778; --line: #d9dee7; --paper: #fff; --good: #17753f;
  --bad: #b3261e; --a: #9aa7ba; --b: #3567c4; --c: #e0912f; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --faint: #9aa5b5; --line: #343c4a; --paper: #151920;
  --good: #62c98c; --bad: #ff8a80; --a: #66748a; --b: #6f9cf0; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 72rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.4rem; margin: 0 } h2 { font-size: 1.1rem; margin-top: 2.2rem; border-bottom: 1px solid var(--line) }
.good, .bad { font-size: 1.2rem; font-weight: 600 } .good { color: var(--good) } .bad { color: var(--bad) }
.scroll { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: left; white-space: nowrap; border-bottom: 1px solid var(--line) }
th { color: var(--faint) } .number { text-align: right }
.track { width: 6rem } .bar { height: .6rem; min-width: 1px; background: var(--b) }
svg { display: block; width: 100%; min-width: 36rem; max-width: 50rem; font-size: 12px } text { fill: var(--faint) }
.a { fill: var(--a) } .b { fill: var(--b) } .c { fill: var(--c) }
.grid { stroke: var(--line) } .limit { stroke: var(--bad); stroke-width: 2; fill: none }
"""
_WIDTH = 800
_LEFT = 90


class _Markup(str):
    """Text that is HTML already."""


def _element(tag: str, *children: str, **attributes: object) -> _Markup:
    named = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(f"{value:.1f}" if type(value) is float else str(value))}"'
        for name, value in attributes.items()
    )
    inner = "".join(one if isinstance(one, _Markup) else html.escape(_sections.printable(one)) for one in children)
    return _Markup(f"<{tag}{named}>{inner}</{tag}>")


def page(report: Findings) -> str:
    title, verdict = _sections.title(report), _sections.verdict(report)
    body = [_element("h1", title), _element("p", verdict, class_="good" if verdict.startswith("Fits") else "bad")]
    for section in _sections.sections(report):
        body.append(_element("h2", section.title))
        body += _memory_chart(report) if section.title == "Memory" else []
        body += [_element("p", part) if isinstance(part, str) else _table(part) for part in section.parts]
        body += _roofline(report) if section.title.startswith("Speed") else []
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f"{_element('title', title)}<style>{_STYLE}</style></head>\n{_element('body', *body)}</html>\n"
    )


def _table(table: _sections.Table) -> _Markup:
    classes = ["number" if heading.startswith(">") else "text" for heading in table.headings]

    def cells(tag: str, texts: list[str]) -> list[_Markup]:
        return [_element(tag, text, class_=kind) for text, kind in zip(texts, classes, strict=True)]

    rows = [cells("th", [heading.removeprefix(">") for heading in table.headings])]
    rows += [cells("td", row) for row in table.rows]
    if heaviest := max(table.weights, default=0):
        rows[0].insert(0, _element("th"))
        for row, weight in zip(rows[1:], table.weights, strict=True):
            bar = _element("div", class_="bar", style=f"width: {weight / heaviest:.1%}")
            row.insert(0, _element("td", _element("div", bar, class_="track")))
    return _element("div", _element("table", *(_element("tr", *row) for row in rows)), class_="scroll")


def _chart(label: str, height: int, shapes: list[_Markup]) -> list[_Markup]:
    chart = _element("svg", *shapes, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=label)
    return [_element("div", chart, class_="scroll")]


def _memory_chart(report: Findings) -> list[_Markup]:
    """A bar for each of the largest programs, against the device's capacity."""
    programs = _sections.largest_programs(report)
    if not programs:
        return []
    scale = (_WIDTH - _LEFT - 80) / max(report.peak_bytes, report.tpu.hbm_bytes)
    names = {"a": "other tensors", "b": "arguments", "c": "working"}
    bottom = 26 + 26 * len(programs)
    shapes = []
    for row, program in enumerate(programs):
        x, y = float(_LEFT), 26 + 26 * row
        shapes.append(_element("text", f"program {program.number}", x=0, y=y + 14))
        held = program.resident_bytes, program.argument_bytes
        for (colour, name), part in zip(names.items(), (*held, max(0, program.peak_bytes - sum(held))), strict=True):
            tip = _element("title", f"{name}: {size(part)}")
            shapes.append(_element("rect", tip, x=x, y=y, width=part * scale, height=18, class_=colour))
            x += part * scale
        shapes.append(_element("text", size(program.peak_bytes), x=_WIDTH, y=y + 14, text_anchor="end"))
    limit = _LEFT + report.tpu.hbm_bytes * scale
    shapes.append(_element("line", x1=limit, x2=limit, y1=18, y2=bottom, class_="limit"))
    shapes.append(_element("text", f"HBM: {size(report.tpu.hbm_bytes)}", x=limit, y=12, text_anchor="middle"))
    for column, (colour, name) in enumerate(names.items()):
        shapes.append(_element("rect", x=_LEFT + 130 * column, y=bottom + 8, width=12, height=12, class_=colour))
        shapes.append(_element("text", name, x=_LEFT + 18 + 130 * column, y=bottom + 18))
    return _chart("Peak memory of each program against the device's", bottom + 30, shapes)


def _roofline(report: Findings) -> list[_Markup]:
    """The flops a second that the estimates imply, against flops a byte. Both axes are in powers of ten."""
    points = {
        one.number: (math.log10(one.flops / one.bytes_accessed), math.log10(one.flops / one.estimated_seconds))
        for one in _sections.slowest_programs(report)
        if one.flops and one.bytes_accessed and one.estimated_seconds and one.flops > one.bytes_accessed / 1000
    }
    if not points:
        return []
    peak, bandwidth = math.log10(report.tpu.bfloat16_flops), math.log10(report.tpu.bytes_per_second)
    xs, ys = zip(*points.values(), strict=True)
    left, right = math.floor(min(0, *xs)), math.ceil(max(4, *xs))
    low, high = math.floor(min(bandwidth + left, *ys)), math.ceil(max(peak + 0.2, *ys))
    top, bottom = 24, 250

    def at(x: float, y: float) -> tuple[float, float]:
        across, up = (x - left) / (right - left), (y - low) / (high - low)
        return _LEFT + across * (_WIDTH - _LEFT - 30), bottom - up * (bottom - top)

    shapes = [_element("text", "estimated flops a second", x=0, y=12)]
    for power in range(left, right + 1):
        x = at(power, low)[0]
        shapes.append(_element("line", x1=x, x2=x, y1=top, y2=bottom, class_="grid"))
        shapes.append(_element("text", f"{10.0**power:g}", x=x, y=bottom + 16, text_anchor="middle"))
    for power in range(low, high + 1):
        x, y = at(right, power)
        shapes.append(_element("line", x1=_LEFT, x2=x, y1=y, y2=y, class_="grid"))
        shapes.append(_element("text", f"1e{power}", x=_LEFT - 8, y=y + 4, text_anchor="end"))
    roof = at(left, bandwidth + left), at(peak - bandwidth, peak), at(right, peak)
    shapes.append(_element("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in roof), class_="limit"))
    for number, point in points.items():
        x, y = at(*point)
        shapes.append(_element("circle", _element("title", f"program {number}"), cx=x, cy=y, r=5, class_="b"))
        shapes.append(_element("text", str(number), x=x + 8, y=y + 12))
    legend = "flops a byte. The line is the device's limit; bytes that stay on the chip can lift a point over it"
    shapes.append(_element("text", legend, x=_LEFT, y=bottom + 36))
    return _chart("Each program under the device's roofline", bottom + 44, shapes)
