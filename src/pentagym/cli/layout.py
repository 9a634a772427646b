"""Columns of plain text."""

import textwrap


def table(rows: dict[str, str]) -> str:
    width = max(map(len, rows)) + 2
    indented = {label: textwrap.indent(text, " " * width) for label, text in rows.items()}
    return "\n".join(f"{label:{width}}{text[width:]}" for label, text in indented.items())


def grid(rows: list[list[str]], numbers: range = range(0)) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = (
        (c.rjust(widths[i]) if i in numbers else c.ljust(widths[i]) for i, c in enumerate(row))
        for row in rows
    )
    return [f"  {'  '.join(cells)}".rstrip() for cells in aligned]
