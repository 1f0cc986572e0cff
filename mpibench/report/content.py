"""What a study returns. All text in it is plain text; each way of showing it does its own escaping."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mpibench.results.failure import Failure
from mpibench.results.run import Clock
from mpibench.wording import number

Row = Mapping[str, Any]
CLOCK_NAMES = {"steady": "steady-state time", "process": "whole-process time"}


@dataclass(frozen=True)
class Context:
    """What a study is given beside the runs."""

    clock: Clock = "steady"
    failures: Sequence[Failure] = ()


@dataclass(frozen=True)
class Column:
    key: str
    heading: str
    show: Callable[[Any], str] = number
    numeric: bool = True

    def cell(self, row: Row) -> str:
        """A value, followed by its interval if the row has `KEY_low` and `KEY_high`."""
        value, low, high = (row.get(self.key + end) for end in ("", "_low", "_high"))
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return "–"
        return self.show(value) + ("" if low is None else f" ({self.show(low)} to {self.show(high)})")


def text_column(key: str, heading: str) -> Column:
    return Column(key, heading, str, numeric=False)


def whole_column(key: str, heading: str) -> Column:
    return Column(key, heading, "{:,}".format)


@dataclass(frozen=True)
class Table:
    key: str  # in JSON, where tables with one key are joined and rows keep the fields that no column shows
    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    notes: Sequence[str] = ()
    on_terminal: bool = True
    most_shown: int = 200  # to a reader; JSON and exports have every row

    @property
    def shown_rows(self) -> Sequence[Row]:
        return self.rows[: self.most_shown]

    @property
    def shown_notes(self) -> Sequence[str]:
        hidden = len(self.rows) - len(self.shown_rows)
        return [*[f"{hidden:,} more rows are in --json and in exports."] * bool(hidden), *self.notes]


@dataclass(frozen=True)
class Figure:
    caption: str
    draw: Callable[[Any], None]  # given an empty matplotlib Figure, and only if a page is wanted


@dataclass(frozen=True)
class Section:
    title: str
    findings: Sequence[str] = ()
    tables: Sequence[Table] = ()
    figures: Sequence[Figure] = ()
    pictures: Sequence[tuple[str, Any]] = ()  # caption, and bytes of [images, height, width, channels]
