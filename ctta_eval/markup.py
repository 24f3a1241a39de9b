"""A table as Markdown, LaTeX or CSV. Names stay plain text in each."""

import csv
import io
import re
from dataclasses import dataclass, field

LATEX_ESCAPES = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}",
    "±": r"$\pm$",
} | {c: "\\" + c for c in "&%$#_{}"}  # fmt: skip


class Best(str):
    """The best figure of its column."""


@dataclass(frozen=True)
class Table:
    title: str
    head: list[str]
    rows: list[list[str]]  # each starts with its name
    quoted: list[list[str]] = field(default_factory=list)  # set apart, where the format can


def csv_text(text: str) -> str:
    """Keep a spreadsheet from reading a name as a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(table: Table) -> str:
    out = io.StringIO()
    rows = ([csv_text(name), *cells] for name, *cells in table.rows + table.quoted)
    lines = [[table.title], [csv_text(name) for name in table.head], *rows]
    csv.writer(out, lineterminator="\n").writerows(lines)
    return out.getvalue()


def as_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        special = r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])"
        return re.sub(special, r"\\\g<0>", " ".join(text.split()))

    rows = [[escape(text) for text in row] for row in (table.head, *table.rows, *table.quoted)]
    first, *widths = (max(*map(len, column), 3) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    padded = (
        [name.ljust(first), *map(str.rjust, cells, widths, strict=True)] for name, *cells in rows
    )
    return "\n".join([escape(table.title), "", *(f"| {' | '.join(row)} |" for row in padded), ""])


def as_latex(table: Table) -> str:
    def escape(text: str) -> str:
        plain = "".join(LATEX_ESCAPES.get(c, c) for c in " ".join(text.split()))
        plain = "--" if text == "-" else re.sub(r"^-(?=\d+\.\d)", "$-$", plain)
        return rf"\textbf{{{plain}}}" if isinstance(text, Best) else plain

    def section(rule: str, rows: list[list[str]]) -> list[str]:
        return [rule, *(" & ".join(map(escape, row)) + r" \\" for row in rows)] if rows else []

    return "\n".join([
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table*}",
        r"\centering\small\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{escape(table.title)}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(table.head) - 1)}}}",
        *section(r"\toprule", [table.head]),
        *section(r"\midrule", table.rows),
        *section(r"\midrule", table.quoted),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table*}",
        "",
    ])  # fmt: skip


FORMATS = {"markdown": as_markdown, "latex": as_latex, "csv": as_csv}
