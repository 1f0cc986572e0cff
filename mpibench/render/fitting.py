"""Fits a table into a terminal's width without breaking a word."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rich.cells import cell_len

GAP = 2  # between two columns
_TEXT_WIDTHS = (60, 40, 28, 18)


@dataclass(frozen=True)
class Laid:
    """A column as it is printed."""

    heading: str
    cells: Sequence[str]
    numeric: bool
    width: int


def fit(columns: Sequence[tuple[str, Sequence[str], bool]], width: int) -> list[list[Laid]]:
    """Each column is its heading, its cells, and whether they are numbers. Returns blocks of columns.

    Headings wrap first, then intervals go below their values and text wraps. If that is not enough, the
    table continues in a further block, which repeats the columns that tell the rows apart.
    """
    for stacked, text_width in [(False, width), *((s, each) for each in _TEXT_WIDTHS for s in (False, True))]:
        laid = [_laid(*column, stacked, text_width, width // 2) for column in columns]
        if _width(laid) <= width:
            return [_with_lower_headings(laid, width)]
    laid = [_laid(*column, True, _TEXT_WIDTHS[-2], width // 2 - GAP) for column in columns]
    keys = laid[:1]
    for column in laid[1:3]:
        if len(set(zip(*(each.cells for each in keys), strict=True))) < len(column.cells):
            keys = [*keys, column] if _width([*keys, column]) <= width // 2 else keys
    blocks = [list(keys)]
    for column in (each for each in laid if not any(each is key for key in keys)):
        if _width([*blocks[-1], column]) > width:
            blocks.append(list(keys))
        blocks[-1].append(column)
    return [_with_lower_headings(block, width) for block in blocks]


def _with_lower_headings(columns: list[Laid], width: int) -> list[Laid]:
    """The room that is left goes to the tallest heading, a character at a time."""
    for _ in range(width - _width(columns)):
        heights = [len(textwrap.wrap(each.heading, each.width)) for each in columns]
        if max(heights) <= 1:
            break
        tallest = heights.index(max(heights))
        columns[tallest] = replace(columns[tallest], width=columns[tallest].width + 1)
    return columns


def _laid(
    heading: str, cells: Sequence[str], numeric: bool, stacked: bool, text_width: int, most: int
) -> Laid:
    """Only a word that is longer than `most`, such as a path, is broken."""
    if numeric and stacked:
        cells = [re.sub(r" (?=\(.* to )", "\n", cell) for cell in cells]
    longest = max((cell_len(line) for cell in cells for line in cell.split("\n")), default=0)
    words = [*heading.split(), *(word for cell in cells for word in cell.split() if not numeric)]
    least = min(most, max(map(cell_len, words), default=1))
    return Laid(heading, cells, numeric, max(least, longest if numeric else min(longest, text_width)))


def _width(columns: Sequence[Laid]) -> int:
    return sum(each.width + GAP for each in columns) - GAP
