"""A report for the terminal."""

import textwrap

from torch_systolic.plan._sections import Page, Table, printable

_WIDTH = 110
_INDENT = "  "


def page(content: Page) -> str:
    blocks = [printable(content.title) + "\n" + content.headline]
    for section in content.sections:
        parts = [_table(part) if isinstance(part, Table) else _paragraph(part) for part in section.parts]
        blocks.append("\n".join([section.title, *parts]))
    return "\n\n".join(blocks)


def _paragraph(text: str) -> str:
    return textwrap.fill(printable(text), _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT)


def _table(table: Table) -> str:
    rows = [[heading.removeprefix(">") for heading in table.headings], *([*map(printable, row)] for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    sides = [">" if heading.startswith(">") else "<" for heading in table.headings]
    lines = ("  ".join(map("{:{}{}}".format, row, sides, widths)) for row in rows)
    return "\n".join(f"{_INDENT * 2}{line}".rstrip() for line in lines)
