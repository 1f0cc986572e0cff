"""Tables for a terminal, and as JSON."""

import json
import os
import re
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
import rich.box
import rich.console
import rich.padding
import rich.table

from mpibench.base.formatting import valid_text
from mpibench.render.content import Section, Table
from mpibench.render.fitting import GAP, fit
from mpibench.render.summary import Summary

_MOST_WARNINGS, _WIDEST_TEXT = 8, 110


def print_json(content: Mapping[str, Any]) -> None:
    """NaN and infinity become null. It is ASCII, and so stays valid in any locale."""
    print(json.dumps(plain(content), indent=2))


def plain(content: Any) -> Any:
    """Exactly as --json gives it."""
    return msgspec.json.decode(_encoded(content))


def _encoded(content: Any) -> bytes:
    plain_types = msgspec.to_builtins(content, enc_hook=lambda number: number.item())  # NumPy's
    return msgspec.json.encode(_with_valid_text(plain_types))


def _with_valid_text(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _with_valid_text(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return list(map(_with_valid_text, content))
    return valid_text(content) if isinstance(content, str) else content


def tables_by_key(sections: Sequence[Section]) -> dict[str, list[Any]]:
    tables: dict[str, list[Any]] = {}
    for section in sections:
        for table in section.tables:
            if table.key:
                tables.setdefault(table.key, []).extend(table.rows)
    return tables


def print_summary(summary: Summary) -> None:
    terminal = console()
    for answer in summary.answers:
        terminal.print(sanitize(answer.question), style="bold")
        _print_wrapped(answer.text, "  ")
        if answer.table and answer.table is summary.table:
            _print_grid(answer.table, indent=2)
    if summary.next_steps:
        terminal.print("\nWhat costs the most time", style="bold")
    for number, step in enumerate(summary.next_steps, 1):
        _print_wrapped(step.finding, f"  {number}. ")
        if step.command:
            _print_command(step.command, terminal.width)
    if summary.warnings:
        terminal.print("\nWarnings", style="bold")
    for warning in summary.warnings[:_MOST_WARNINGS]:
        _print_wrapped(warning, "  - ")
    if (more := len(summary.warnings) - _MOST_WARNINGS) > 0:
        print(f"  - and {more} more")
    print()


def _print_command(command: str, width: int) -> None:
    """Breaks its lines so that it can still be pasted."""
    lines = ["     $"]
    for word in re.findall(r"""(?:'[^']*'|"[^"]*"|\S)+""", sanitize(command)):
        if len(lines[-1]) + len(word) + 3 > width and lines[-1].strip() != "$":
            lines[-1:] = [f"{lines[-1]} \\", " " * 8]
        lines[-1] += f" {word}"
    print(*lines, sep="\n")


def print_sections(sections: Sequence[Section], with_listings: bool = False) -> None:
    for section in sections:
        for table in section.tables:
            if table.on_terminal and table.shown_rows:
                print_table(table)
        if with_listings:
            for title, listing in section.listings:
                _print_sentence(title, "bold")
                print(*map(sanitize, listing.split("\n")), sep="\n")
    for finding in dict.fromkeys(finding for section in sections for finding in section.sentences):
        # They come last, so that they stay in view.
        if _is_terminal():
            _print_wrapped(finding, "- ")
        else:
            _print_sentence(f"- {finding}")


def print_table(table: Table) -> None:
    _print_sentence(table.title, "bold")
    _print_grid(table)
    for note in table.shown_notes:
        _print_sentence(note, "dim")
    print()


def _print_grid(table: Table, indent: int = 0) -> None:
    terminal = console()
    columns = [
        (sanitize(each.heading), [sanitize(each.cell(row)) for row in table.shown_rows], each.numeric)
        for each in table.columns
    ]
    for number, block in enumerate(fit(columns, terminal.width - indent)):
        grid = rich.table.Table(
            box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, GAP - 1)
        )
        for each in block:
            justify: Literal["right", "left"] = "right" if each.numeric else "left"
            grid.add_column(each.heading, justify=justify, width=each.width, overflow="fold")
        for cells in zip(*(each.cells for each in block), strict=True):
            grid.add_row(*cells)
        terminal.print(rich.padding.Padding(grid, (int(number > 0), 0, 0, indent), expand=False))


def _print_sentence(text: str, style: str | None = None) -> None:
    """In a log it stays one line, which can be searched for."""
    console().print(sanitize(text), style=style, soft_wrap=not _is_terminal())


def _print_wrapped(text: str, first: str) -> None:
    options: dict[str, Any] = {"initial_indent": first, "subsequent_indent": " " * len(first)}
    width = min(console().width, _WIDEST_TEXT)
    print(textwrap.fill(sanitize(text), width, break_long_words=False, break_on_hyphens=False, **options))


def _is_terminal() -> bool:
    return sys.stdout.isatty()


def console() -> rich.console.Console:
    return rich.console.Console(
        markup=False,
        highlight=False,
        emoji=False,
        width=None if _is_terminal() or "COLUMNS" in os.environ else 80,
    )


def sanitize(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "\ufffd", valid_text(text))
