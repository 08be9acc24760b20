"""Tables as booktabs tables, in a file that compiles alone and can be `\\input` as well."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from makelm.report.tables import REMARKS, TextTable
from makelm.report.text_formats import one_line
from makelm.results.conditions import Note

_WIDTH_IN_CHARACTERS = 112
_COLUMN_IN_CHARACTERS = 56
_LINES_IN_A_FLOAT = 36
# LaTeX can hold back only so many floats.
_FLOATS_BEFORE_A_BREAK = 16
_HEAD = r"""% Compile this file as it is, or \input it in a paper that loads booktabs and graphicx.
\def\makelmend{}
\ifdefined\section\else
\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx}
\def\makelmend{\end{document}}
\begin{document}
\fi
\def\makelmfit#1{\sbox0{#1}%
  \ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{#1}}\fi\fi\usebox0}
"""
_SPECIAL = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    # Braced, since a line break would take these as its options.
    **{char: f"{{{char}}}" for char in "[*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "ß": r"\ss{}",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def to_latex(tables: Sequence[TextTable]) -> str:
    floats = [text for table in tables for text in _floats(_with_footnotes(table))]
    for index in range(_FLOATS_BEFORE_A_BREAK, len(floats), _FLOATS_BEFORE_A_BREAK):
        floats[index] = f"\\clearpage\n{floats[index]}"
    return "\n".join([_HEAD, *floats, "\\makelmend\n"])


def latex_text(text: str) -> str:
    escaped = "".join(map(_character, unicodedata.normalize("NFC", one_line(text))))
    signed = re.sub(r"(?:^|(?<=[ (])|(?<=\{\[\}))-(?=\d)", "$-$", escaped)
    return re.sub("-(?=-)", "-{}", signed)


def _character(char: str) -> str:
    if char in _SPECIAL or char.isascii():
        return _SPECIAL.get(char, char)
    parts = unicodedata.normalize("NFD", char)
    letter, accent = parts[0], parts[1:]
    if letter.isascii() and letter.isalpha() and accent in _ACCENTS:
        return f"\\{_ACCENTS[accent]}{{{letter}}}"
    # pdfLaTeX stops at a character that it has no font for; XeLaTeX and LuaLaTeX don't.
    return f"\\ifdefined\\Umathchar {char}\\else(U+{ord(char):04X})\\fi{{}}"


def _with_footnotes(table: TextTable) -> TextTable:
    """Remarks become numbers, spelled out beneath: in a column they would push figures aside."""
    if table.headings[-1] != REMARKS:
        return table
    remarks = dict.fromkeys(line[-1] for line in table.lines if line[-1])
    marks = {remark: f"({number})" for number, remark in enumerate(remarks, 1)}
    return replace(
        table,
        headings=[*table.headings[:-1], "note"],
        lines=[[*line[:-1], marks.get(line[-1], "")] for line in table.lines],
        notes=[*(Note(f"{mark} {remark}.") for remark, mark in marks.items()), *table.notes],
    )


def _floats(table: TextTable) -> list[str]:
    """A wide table is cut into stacked blocks and a long one into floats, to stay on the page."""
    headings, *lines = table.escaped(latex_text, r"\textbf{{{}}}".format)
    pages: list[list[str]] = []
    room = 0
    for block in table.blocks(_WIDTH_IN_CHARACTERS, gap=3):
        columns = "l" * table.num_labels + "r" * (len(block) - table.num_labels)
        for start in range(0, len(lines), _LINES_IN_A_FLOAT):
            part = lines[start : start + _LINES_IN_A_FLOAT]
            if len(part) > room:
                pages.append([])
                room = _LINES_IN_A_FLOAT
            room -= len(part) + 3
            pages[-1].append(
                _tabular(columns, [[line[i] for i in block] for line in (headings, *part)])
            )
    notes = "\n".join(latex_text(note.text) for note in table.notes)
    if len(notes) > (room + 8) * _WIDTH_IN_CHARACTERS:
        return [*_wrapped(table, pages), f"{{\\footnotesize\\noindent\n{notes}\\par}}\n"]
    pages[-1].append(f"\\parbox{{\\linewidth}}{{\\footnotesize\n{notes}}}\n")
    return _wrapped(table, pages)


def _tabular(columns: str, rows: list[list[str]]) -> str:
    head, *body = (f"{' & '.join(row)} \\\\\n" for row in rows)
    return (
        f"\\makelmfit{{%\n\\begin{{tabular}}{{{columns}}}\n\\toprule\n{head}\\midrule\n"
        f"{''.join(body)}\\bottomrule\n\\end{{tabular}}}}\\par\\medskip\n"
    )


def _wrapped(table: TextTable, pages: list[list[str]]) -> list[str]:
    # In a paper of two columns, the starred float spans both.
    is_wide = len(table.blocks(_COLUMN_IN_CHARACTERS, gap=3)) > 1
    kind = "table*" if is_wide else "table"
    caption = latex_text(table.caption or table.title)
    return [
        f"\\begin{{{kind}}}[!htbp]\n\\centering\\small\n"
        f"\\caption{{{caption}{' (continued)' if index else ''}}}\\smallskip\n"
        f"{''.join(page)}\\end{{{kind}}}\n"
        for index, page in enumerate(pages)
    ]
