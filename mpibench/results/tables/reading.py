"""Reads a timing table: older or published measurements, one launch per row. Each row becomes a Run."""

import filecmp
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mpibench.base.formatting import valid_text
from mpibench.base.user_files import read_text
from mpibench.errors import BadInput
from mpibench.render.exports import EXPORT_COLUMN, EXPORT_COMMENT
from mpibench.results.arrays import Epochs, Ranks
from mpibench.results.other_files import NO_SCALING
from mpibench.results.run import Assumption, Reported, Run
from mpibench.results.tables.cells import GPU_WORDS, Notation, doubtful_number, is_missing, split_quantity
from mpibench.results.tables.headers import BATCH, GPUS, WORKERS, meaning_of, words_of
from mpibench.results.tables.other_columns import read_other_columns
from mpibench.results.tables.roles import (
    COUNTS,
    SETTINGS,
    SIZES,
    Choices,
    assign_roles,
    is_known,
    same_header,
)
from mpibench.results.tables.sheets import MOST_ROWS, Sheet, split_sheets
from mpibench.results.tables.sizes import read_sizes
from mpibench.results.tables.speed import SPEEDS, question_no_speedup, read_speeds, total_speeds
from mpibench.results.tables.values import Values

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".md", ".markdown")
LIMIT_BYTES, _MOST_TABLES = 2**23, 200
_NUMERIC = {*COUNTS, *SPEEDS, GPUS, WORKERS, BATCH, "epochs", "metric_value"}
_COUNTER = re.compile(
    r"(?:(?:global|train|training|trainer|per) )*(step|iteration|iter|epoch)(?: (?:id|idx|index))?"
)
_LEAST_COUNTED = 3
_SUCCESS = re.compile(r"\W*(complete[d]?|ok|success\w*|succeeded|done|pass(ed)?|finished)\W*|[✓✔✅]\W*")


class NoLaunches(BadInput):
    """The file is sound, but is not meant as input: a report's export, or a page of prose."""


class NoTable(BadInput):
    """The file is a log of steps."""


def read_timing_table(path: Path, choices: Choices = ()) -> list[Run]:
    text = read_text(path, LIMIT_BYTES)
    if _is_export(path, text):
        raise NoLaunches(f"{path} was exported from a report, and holds no launches. Use --csv for those.")
    try:
        sheets = split_sheets(text, lambda header: is_known(header, choices))
        if len(sheets) > _MOST_TABLES or sum(len(sheet.rows) for sheet in sheets) > MOST_ROWS:
            raise BadInput(f"the limit for one file is {_MOST_TABLES} tables and {MOST_ROWS:,} rows.")
        if sheets and all(counters := [_step_counter(sheet, choices) for sheet in sheets]):
            raise NoTable(f"{path} has a row for each {counters[0]} of one training. {NO_SCALING}")
        tables = [_values(sheet, choices) for sheet in sheets]
        if timed := [values for values in tables if values.roles.headers.keys() & set(SPEEDS)]:
            for other in (each for each in tables if not any(each is values for values in timed)):
                words = f"the table {other.sheet.title} was skipped, because it has no time or throughput"
                timed[0].assume(None, words, "line_assumed")
            return [run for values in timed for run in _runs(path, values, several=len(timed) > 1)]
    except NoTable:
        raise
    except BadInput as error:
        raise BadInput(f"{path} is not a timing table that can be read: {error}") from None
    kind = NoLaunches if path.suffix.lower() in (".md", ".markdown") else BadInput
    raise kind(f"{path} is not a timing table that can be read: {_why_untimed(sheets)}")


def _is_export(path: Path, text: str) -> bool:
    """Earlier releases left no mark in Markdown. Their tables are known by a numbered link beside them."""
    if re.match(rf'"?{EXPORT_COLUMN}', text) or EXPORT_COMMENT in text:
        return True
    table = re.search(r"^\*\*.+\*\*\n\n\| .+ \|\n(\| (:---|---:) )+\|$", text, re.MULTILINE)
    if not table:
        return False
    if path.name == "proposal.md" and "\n![" in text:
        return True
    numbered = path.parent.glob("*-table-[0-9]*.md")
    return table.start() == 0 and any(each.exists() and filecmp.cmp(each, path) for each in numbered)


def _step_counter(sheet: Sheet, choices: Choices) -> str | None:
    """Returns what the rows count, if a column numbers the steps or the epochs of a training.

    Beside several sizes, an iteration or an epoch may be a repeat of a launch.
    """
    sized = [each for each in sheet.headers if meaning_of(each).key in (*SIZES, GPUS, WORKERS)]
    has_sizes = any(len(set(sheet.cells(each))) > 1 for each in sized if words_of(each) != "rank")
    for header in sheet.headers:
        found, cells = _COUNTER.fullmatch(words_of(header)), set(sheet.cells(header)) - {""}
        if not found or any(same_header(typed, header) for _, typed in choices):
            continue
        if len(cells) >= _LEAST_COUNTED and all(re.fullmatch(r"\d+(\.0)?", cell) for cell in cells):
            word = "iteration" if found[1] == "iter" else found[1]
            if not has_sizes or (word == "step" and len(cells) < len(sheet.rows)):
                return word
    return None


def _why_untimed(sheets: list[Sheet]) -> str:
    headers = sheets[0].headers if sheets else []
    if sum(bool(re.match(rf"\d+ ?(?:x|{GPU_WORDS}|nodes?)\b", words_of(each))) for each in headers) > 1:
        return "it has a column for each size. Write one row for each size instead."
    found = f" Its columns are: {', '.join(header[:40] for header in headers[:20])}." if headers else ""
    return (
        f"no column is known to give a time or a throughput.{found} Name that column with "
        "--column seconds=HEADER or --column samples_per_second=HEADER."
    )


def _values(sheet: Sheet, choices: Choices) -> Values:
    roles = assign_roles(sheet, choices)
    numbers = [
        cell for key, header in roles.headers.items() if key in _NUMERIC for cell in sheet.cells(header)
    ]
    notation = Notation.of(numbers, sheet.delimiter)
    if not notation.proven:  # a column of percentages or speedups may show it
        ratios = (
            cell for row in sheet.rows.values() for cell in row.values() if cell.endswith(("%", "x", "×"))
        )
        notation = Notation.of(ratios, sheet.delimiter)
    values = Values(sheet, roles, notation, {line: {} for line in sheet.rows})
    if sheet.delimiter == "|" and not notation.proven:  # Markdown is not saved by a spreadsheet in its locale
        values.notation = Notation(frozenset("."), ".")
        for header in roles.headers.values():
            if cell := next((each for each in sheet.cells(header) if re.match(r"\d+,\d{3}", each)), None):
                values.assume(
                    header, f"has numbers such as {cell[:20]}, whose comma was read as a thousands separator"
                )
    for key, header in roles.headers.items():
        if (
            key in SPEEDS
            and not notation.proven
            and (cell := doubtful_number(sheet.cells(header), values.notation))
        ):
            raise BadInput(
                f"{header} '{cell}' is ambiguous: '{cell[-4]}' may be a decimal mark or group thousands. "
                f"Write it as {cell.replace(cell[-4], '')} or as {cell}0."
            )
    return values


def _runs(path: Path, values: Values, several: bool) -> list[Run]:
    if not values.rows:
        raise BadInput(f"it has 0 rows, and must have 1 to {MOST_ROWS:,}.")
    _read_plain_columns(values)
    read_speeds(values)
    read_sizes(values)
    total_speeds(values)
    constants = read_other_columns(values)
    question_no_speedup(values)
    if "model" not in values.roles.headers:
        values.assume(None, f"no column names the model, so it is called {path.stem}")
        constants.append("model")
    if several:
        values.assume(None, f"the table {values.sheet.title} has its own curves", "line_assumed")
    if values.sheet.headers[-2:] == ["file", "launch"]:  # written by --csv
        values.assumptions.clear()
    _question_one_size(values)
    assumptions, headers = tuple(values.assumptions), tuple(values.sheet.headers)
    about = assumptions, headers, tuple(constants), _confirmed(values)
    runs = []
    for line, row in values.rows.items():
        row.setdefault("settings", {}).update({"section": values.sheet.title} if several else {})
        seconds, rate = row.get("seconds"), row.get("samples_per_second")
        clock = str(row.get("clock", "reported")).lower()
        reported = Reported(line, seconds, rate, row.get("nodes"), row.get("threads"), clock, *about)
        runs.append(_run(path, {"model": valid_text(path.stem)} | row, reported))
    return runs


def _confirmed(values: Values) -> frozenset[str]:
    """Returns "speed" and "size" if --column has named the columns that give them."""
    chosen = {key for key, header in values.roles.headers.items() if header in values.roles.chosen}
    kinds = {"speed": SPEEDS, "size": SIZES}
    return frozenset(kind for kind, keys in kinds.items() if chosen & set(keys))


def _read_plain_columns(values: Values) -> None:
    """A name is spelled as it first was, whatever its letter case later."""
    for key, header in values.roles.headers.items():
        if key in ("epochs", "metric_value"):
            numbers = values.parsed(key, lambda cell: split_quantity(cell, values.notation), _is_blank)
            for line, (amount, words) in numbers.items():
                amount /= 100 if words == "%" else 1
                values.rows[line][key] = int(amount) if amount.is_integer() else amount
        elif key not in _NUMERIC:
            spellings: dict[str, str] = {}
            for line, cells in values.sheet.rows.items():
                if cell := cells[header]:
                    values.rows[line][key] = spellings.setdefault(cell.casefold(), cell)
                elif key == "model":
                    raise BadInput(f"line {line} has no model. Give it in every row, also in merged cells.")
        if key == "metric_value" and "metric" not in values.roles.headers and header.lower() != key:
            metric = "perplexity" if "perplexity" in header.lower() else "accuracy"
            for row in values.rows.values():
                row["metric"] = metric
            if header.lower() != metric:
                values.assume(header, f"was read as the final {metric}")
        elif (
            key in ("model", "status", "epochs")
            and words_of(header) != key
            and not values.roles.is_stated(key)
        ):
            values.assume(header, f"was read as the {key}")


def _is_blank(cell: str) -> bool:
    return is_missing(cell) or not re.search(r"[1-9]", cell)


def _question_one_size(values: Values) -> None:
    """Rows of one size that only unknown columns tell apart probably have their size in such a column."""
    rows = [row for row in values.rows.values() if "failed" not in row]
    known = [
        {k: v for k, v in row.items() if k in {*SETTINGS, "ranks", "nodes"} - {"seed", "launch"}}
        for row in rows
    ]
    speeds = [row.get("samples_per_second") or 1 / row["seconds"] for row in rows]
    if len(rows) > 1 and all(each == known[0] for each in known) and max(speeds) > 1.25 * min(speeds):
        ranks, header = rows[0].get("ranks", 1), values.roles.headers.get("ranks")
        words = f"every row has {ranks} as its number of ranks, but the speeds differ. If a column gives the "
        words += "size of each run, name it with --column ranks=HEADER or --column nodes=HEADER"
        values.assumptions.append(Assumption("implausible", header, words))


def _run(path: Path, row: Mapping[str, Any], reported: Reported) -> Run:
    settings = {name: value for name, value in row.items() if name in {*SETTINGS, "unit", "device_name"}}
    status = row.get("status", "complete").lower()
    metric = row.get("metric", "quality").lower()
    quality = np.array([row["metric_value"]] if "metric_value" in row else [], float)
    quality /= 100 if metric == "accuracy" and quality.max(initial=0) > 1 else 1  # it was in per cent
    succeeded = _SUCCESS.fullmatch(status) or is_missing(status)
    said = row.get("failed", "") if succeeded else row["status"]
    return Run(
        status="failed" if "failed" in row else "complete" if succeeded else status,
        model=row["model"],
        framework=row.get("framework", ""),
        sync=row.get("sync", ""),
        world_size=row.get("ranks", 1),
        global_batch_size=row.get("global_batch_size", 0),
        epochs=Epochs(quality, np.zeros(len(quality), int), quality * math.nan),
        ranks=Ranks.from_columns(1, {"threads": row.get("threads", 1)}),
        metric=metric,
        higher_is_better=metric not in ("perplexity", "loss"),
        settings=row["settings"] | settings,
        flags={"failed": f"the table says '{said[:100]}'"} if not is_missing(said) else {},
        path=path,
        reported=reported,
    )
