"""Tables and documents as Markdown and LaTeX. Users' names stay text in both."""

import re
from collections.abc import Iterable

from mpibench.render.content import Document, Table
from mpibench.render.terminal import sanitize

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"[": "{[}", "*": "{*}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "–": "--", "×": r"$\times$"}
_LATEX |= {"µ": r"$\mu$", "\ufffd": "?"} | {character: f"\\{character}" for character in "&%$#_{}"}
_HAS_GLYPH = re.compile("[À-ÏÑ-Ýß-ïñ-ýÿ]")  # in LaTeX's default fonts


def _in_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", sanitize(text))


def _in_latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in sanitize(text))


def markdown(table: Table) -> str:
    lines = [
        [_in_markdown(column.heading) for column in table.columns],
        ["---:" if column.numeric else ":---" for column in table.columns],
        *([_in_markdown(column.cell(row)) for column in table.columns] for row in table.rows),
    ]
    grid = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return "\n\n".join([f"**{_in_markdown(table.title)}**", grid, *map(_in_markdown, table.notes)]) + "\n"


def latex(table: Table, fitted: bool = False) -> str:
    """`fitted` scales it to the line's width, which needs graphicx."""

    def line(cells: Iterable[str]) -> str:
        return f"    {' & '.join(map(_in_latex, cells))} \\\\"

    alignment = "".join("r" if column.numeric else "l" for column in table.columns)
    return "\n".join(
        [
            "% Needs \\usepackage{booktabs}.",
            "\\begin{table}" + "[!ht]" * fitted,
            "  \\centering",
            f"  \\caption{{{_in_latex(' '.join([f'{table.title}.', *table.notes]))}}}",
            "  " + "\\resizebox{\\linewidth}{!}{" * fitted + f"\\begin{{tabular}}{{{alignment}}}",
            "    \\toprule",
            line(column.heading for column in table.columns),
            "    \\midrule",
            *(line(column.cell(row) for column in table.columns) for row in table.rows),
            "    \\bottomrule",
            "  \\end{tabular}" + "}" * fitted,
            "\\end{table}\n",
        ]
    )


def markdown_document(document: Document, figures: Iterable[str]) -> str:
    """`figures` are the names of their files, without the suffix."""
    blocks = [f"# {_in_markdown(document.title)}"]
    for (paragraphs, table, figure), name in zip(document.parts, figures, strict=True):
        blocks += [*map(_in_markdown, paragraphs), markdown(table).rstrip()]
        blocks += [f"![{_in_markdown(table.title)}]({name}.png)", _in_markdown(figure.caption)]
    return "\n\n".join(blocks) + "\n"


def latex_document(document: Document, figures: Iterable[str]) -> str:
    blocks = [f"\\section*{{{_in_latex(document.title)}}}"]
    for (paragraphs, table, figure), name in zip(document.parts, figures, strict=True):
        picture = f"\\includegraphics[width=0.75\\linewidth]{{{name}.pdf}}"
        blocks += [*map(_in_latex, paragraphs), latex(table, fitted=True)]
        lines = ["\\begin{figure}[!ht]", "  \\centering", f"  {picture}"]
        lines += [f"  \\caption{{{_in_latex(figure.caption)}}}", "\\end{figure}", "\\clearpage"]
        blocks.append("\n".join(lines))
    body = "\n\n".join(blocks)
    # pdfLaTeX stops at a character that it has no glyph for. XeLaTeX and LuaLaTeX keep these.
    foreign = sorted({ord(each) for each in body if ord(each) > 0x7F and not _HAS_GLYPH.match(each)})
    stand_ins = "".join(f"\\DeclareUnicodeCharacter{{{code:04X}}}{{?}}" for code in foreign)
    preamble = [
        "\\documentclass{article}",
        "\\usepackage[margin=2cm]{geometry}",
        "\\usepackage{booktabs,graphicx}",
    ]
    preamble += [f"\\ifdefined\\DeclareUnicodeCharacter{stand_ins}\\fi"] if foreign else []
    return "\n".join([*preamble, "\\begin{document}", body, "\\end{document}\n"])
