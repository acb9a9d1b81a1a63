"""A report in words and tables, for the terminal and the web page alike."""

import os
from collections import Counter
from dataclasses import dataclass, field

from torch_systolic._host.formatting import size
from torch_systolic.plan._findings import Findings, Program, is_too_large

_MOST_ROWS = 10
_ADVICE = {
    "recompile": "Pad batches to a few sizes, to compile less. TORCH_TPU_EXPLAIN=1 shows what changed.",
    "fallback": "A fallback waits for the device, copies its inputs to the host and computes there.",
    "host read": "A read ends a program, and the device idles until the next. Log less often.",
    "64-bit": "A TPU emulates 64-bit numbers with pairs of 32-bit ones. Use int32 and float32 for large tensors.",
}


@dataclass
class Table:
    # A heading that starts with ">" is over numbers.
    headings: list[str]
    rows: list[list[str]]
    # What each row weighs, for a chart.
    weights: list[float] = field(default_factory=list)


@dataclass
class Section:
    title: str
    parts: list[str | Table]


def duration(seconds: float) -> str:
    for unit, scale in (("h", 3600), ("s", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:,.1f} {unit}"
    return f"{seconds * 1e6:.1f} us"


def printable(text: str) -> str:
    """A file's name may hold a terminal's escape codes, or bytes that are no text."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def verdict(report: Findings) -> str:
    if not report.programs and not report.peak_bytes:
        return 'Nothing to plan: no program ran on the device. Move the model there with .to("tpu"), and read a result'
    capacity = f"the {size(report.tpu.hbm_bytes)} on one {report.tpu.kind}"
    share = f"{report.peak_bytes / report.tpu.hbm_bytes:.0%}"
    if is_too_large(report):
        is_exact = all(program.flops is not None for program in report.programs)
        return (
            f"Does not fit: it needs {'' if is_exact else 'at least '}{size(report.peak_bytes)}, {share} of {capacity}"
        )
    if not report.fits:
        return "Would not run: the TPU compiler refuses a program"
    return f"Fits: the peak is {size(report.peak_bytes)}, {share} of {capacity}"


def title(report: Findings) -> str:
    return (
        f"{'Dry plan' if report.dry else 'Plan'} {f'of {report.command} ' * bool(report.command)}for {report.tpu.name}"
    )


def largest_programs(report: Findings) -> list[Program]:
    return sorted(report.programs, key=lambda program: -program.peak_bytes)[: _MOST_ROWS // 2]


def slowest_programs(report: Findings) -> list[Program]:
    compiled = [program for program in report.programs if program.flops is not None]
    return sorted(compiled, key=lambda program: -_total_seconds(program))[:_MOST_ROWS]


def sections(report: Findings) -> list[Section]:
    found = [_memory(report), _speed(report), _collectives(report), _hazards(report), Section("Notes", [*report.notes])]
    return [section for section in found if section.parts]


def _total_seconds(program: Program) -> float:
    return program.runs * (program.estimated_seconds or 0)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _short(place: str) -> str:
    """From the working directory, or from the package's own name."""
    _, is_installed, inside = place.rpartition("-packages/")
    if is_installed and inside.count("/") > 1:
        return f"{inside.partition('/')[0]}/.../{inside.rpartition('/')[2]}"
    return inside.removeprefix(os.getcwd() + os.sep)


def _op(name: str) -> str:
    """A backward op comes after its autograd node's name."""
    node, _, op = name.rpartition("/")
    op = op.replace("_scaled_dot_product_fused_attention_overrideable", "attention")
    return f"{op} (backward)" if "Backward" in node and "backward" not in op else op


def _scaled(count: float) -> str:
    for prefix in ("", " k", " M", " G", " T"):
        if count < 1000:
            return f"{count:.{1 if prefix else 0}f}{prefix}"
        count /= 1000
    return f"{count:,.1f} P"


def _memory(report: Findings) -> Section:
    parts: list[str | Table] = []
    if programs := largest_programs(report):
        rows = [
            [
                str(one.number),
                f"{'>= ' * (one.flops is None)}{size(one.peak_bytes)}",
                *map(size, (one.resident_bytes, one.argument_bytes)),
                size(max(0, one.peak_bytes - one.resident_bytes - one.argument_bytes)),
                _short(one.place),
            ]
            for one in programs
        ]
        parts.append(Table([">program", ">peak", ">other tensors", ">arguments", ">working", "first run at"], rows))
    parts += [f"Program {one.number}: {one.problem}" for one in report.programs if one.problem][:_MOST_ROWS]
    if tensors := report.largest_tensors[:_MOST_ROWS]:
        rows = [
            [
                size(one.bytes),
                f"{one.count:,}",
                one.type,
                _op(one.op) + " (temporary)" * one.temporary,
                _short(one.place),
            ]
            for one in tensors
        ]
        parts.append("The largest tensors at the peak:")
        parts.append(Table([">together", ">count", "type", "made by", "at"], rows, [one.bytes for one in tensors]))
    return Section("Memory", parts)


def _speed(report: Findings) -> Section:
    programs = slowest_programs(report)
    if not programs:
        return Section("", [])
    compiled = [one for one in report.programs if one.flops is not None]
    summary = (
        f"{_counted(len(compiled), 'program')} in {_counted(sum(one.runs for one in compiled), 'run')}: an estimated "
        f"{duration(report.estimated_seconds)} on the device. Compiling took "
        f"{duration(sum(one.compile_seconds for one in compiled))} on this host."
    )
    if missing := len(report.programs) - len(compiled):
        summary += f" That leaves out {_counted(missing, 'program')} for which the compiler gave no figures."
    rows = [
        [
            *(f"{count:,}" for count in (one.number, one.runs)),
            _scaled(one.flops or 0),
            size(one.bytes_accessed or 0),
            _scaled(one.estimated_cycles or 0),
            duration(one.estimated_seconds or 0),
            one.bound or "",
            _short(one.place),
        ]
        for one in programs
    ]
    headings = [">program", ">runs", ">flops", ">bytes", ">est. cycles", ">est. a run", "bound by", "first run at"]
    parts: list[str | Table] = [summary, Table(headings, rows, list(map(_total_seconds, programs)))]
    total = sum(one.runs * (one.estimated_cycles or 0) for one in compiled)
    fusions = [(one.runs * fusion.estimated_cycles, one, fusion) for one in compiled for fusion in one.fusions]
    if fusions := sorted(fusions, key=lambda entry: -entry[0])[:_MOST_ROWS]:
        rows = [
            [
                f"{cycles / total:.1%}",
                str(one.number),
                f"{fusion.count:,}",
                _op(fusion.op),
                fusion.type,
                _short(fusion.place),
            ]
            for cycles, one, fusion in fusions
        ]
        parts.append("The costliest fusions, by their share of all estimated cycles:")
        parts.append(Table([">share", ">program", ">count", "op", "type", "at"], rows, [entry[0] for entry in fusions]))
    return Section("Speed (the compiler's estimates, not measurements)", parts)


def _collectives(report: Findings) -> Section:
    calls: Counter[tuple[str, str, int, int, int, str]] = Counter()
    for program in report.programs:
        for one in program.collectives:
            place = one.place or program.place
            calls[one.kind, one.type, one.group_size, one.bytes, one.bytes_sent, place] += one.count * program.runs
    sent = Counter({key: count * key[4] for key, count in calls.items()})
    rows = [
        [key[0], key[1], str(key[2]), f"{calls[key]:,}", size(key[3]), size(key[4]), size(total), _short(key[5])]
        for key, total in sent.most_common(_MOST_ROWS)
    ]
    headings = ["collective", "type", ">ranks", ">calls", ">tensor", ">sent a call", ">sent in all", "at"]
    summary = f"Each device sends {size(sent.total())} in {_counted(calls.total(), 'call')}, counted as on a ring."
    table = Table(headings, rows, [total for _, total in sent.most_common(_MOST_ROWS)])
    return Section("Collectives", [summary, table] if rows else [])


def _hazards(report: Findings) -> Section:
    rows, advice = [], []
    for kind, remedy in _ADVICE.items():
        hazards = [hazard for hazard in report.hazards if hazard.kind == kind]
        rows += [[kind, f"{one.count:,}", one.detail, _short(one.place)] for one in hazards[: _MOST_ROWS // 2]]
        if rest := hazards[_MOST_ROWS // 2 :]:
            rows.append([kind, f"{sum(one.count for one in rest):,}", f"at {_counted(len(rest), 'more line')}", ""])
        advice += [remedy] * bool(hazards)
    if not rows:
        return Section("What will hurt", ["No recompiles, fallbacks, host reads or large 64-bit arithmetic."])
    return Section("What will hurt", [Table(["kind", ">count", "what", "at"], rows), *advice])
