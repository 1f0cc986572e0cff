"""Decides which of the remaining columns change the work, and which only label or measure a run.

In doubt a column separates curves: that may split one curve in two, but it never gives a wrong speedup.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from mpibench.config.roles import SEPARATES_CURVES
from mpibench.results.groups import StoredSettings, declarations
from mpibench.results.tables.cells import GPU_WORDS, is_missing
from mpibench.results.tables.headers import (
    GPUS,
    LABEL,
    MEASURE,
    STEPS_PER_SECOND,
    WORK,
    WORK_WORDS,
    WORKERS,
    meaning_of,
    words_of,
)
from mpibench.results.tables.roles import COUNTS, IGNORE, KEYS, OTHER_MEANING, RATES, SETTING, TIMES, option
from mpibench.results.tables.speed import SPEEDS
from mpibench.results.tables.values import Values

_NOT_OF_THE_WORK = {*SPEEDS, "metric_value", "launch", "status", "seed", "failed"}
# Under these names, a column would mean something else in a run's identity, or would not count in it.
_RESERVED = OTHER_MEANING | {"table", "measure", "processor", "unit", "program"}
_RESERVED |= {
    name for name, each in declarations(StoredSettings).items() if each.role not in SEPARATES_CURVES
}
_NUMBER = re.compile(r"[-+~]?(\d*[.,]?\d+) ?[%×a-zA-Z/]*")
_IDENTIFIER = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d?[/.]\d\d?[/.]\d{4}.*|https?://.*|\S+\.(?:log|out|err|h5)")
_NOTES = re.compile(r"notes?|comments?|remarks?")
_FAILURE = re.compile(r"(?<!no )(?<!not )\b(?:diverge[ds]|nan|oom|out of memory|crashed|failed|timed out)\b")
_COUNTER = re.compile(r"(?i)(?:#|r|run|rep|repeat|trial|attempt|seed|job)?[ _#-]*\d+")
_ROUNDING = 1.06  # of a number with two digits, such as a speedup of 1.9
_SIZE_WORDS = re.compile(rf"\b(?:single|multi\w*|one|two|\d+x?|x|{GPU_WORDS}|nodes?|ranks?|baseline)\b")


def read_other_columns(values: Values) -> list[str]:
    """Adds those that may change the work to each row's `settings`. Returns the constant ones."""
    roles, constant = values.roles, []
    peers = defaultdict(list)  # the rows that would pass for repeats of each other
    for n, row in enumerate(values.rows.values()):
        peers[frozenset(item for item in row.items() if item[0] not in _NOT_OF_THE_WORK)].append(n)
    for header in (each for each in values.sheet.headers if not roles.key_of(each)):
        cells = ["" if is_missing(cell) else cell for cell in values.sheet.cells(header)]
        chosen = roles.chosen.get(header)
        if chosen == IGNORE or not any(cells):
            continue
        if not chosen and _NOTES.fullmatch(words_of(header)):
            _read_notes(values, header, cells)
        if chosen != SETTING and (why := _why_ignored(values, header, cells)):
            fix = f"If it changes the work, pass {option(SETTING, header)}"
            values.assume(header, f"was ignored, because {why}. {fix}", "column_ignored")
            continue
        name = words_of(header).replace(" ", "_") or header
        name += " column" if name in KEYS or name in _RESERVED else ""
        spellings: dict[str, str] = {}
        for row, cell in zip(values.rows.values(), cells, strict=True):
            row.setdefault("settings", {})[name] = spellings.setdefault(_normal(cell), cell)
        if len(spellings) == 1:
            constant.append(name)
        if chosen != SETTING:
            fix = f"If it only labels a run, pass {option(IGNORE, header)}"
            varies = f"was read as a setting, so each of its values has its own curve. {fix}"
            values.assume(header, varies if len(spellings) > 1 else "was read as a setting with one value")
    _read_subheadings(values, list(peers.values()))
    return constant


def _read_notes(values: Values, header: str, cells: Sequence[str]) -> None:
    """Most notes only label a run, but one may say "diverged" or "with AMP"."""
    work = [" ".join(sorted(set(WORK_WORDS.findall(words_of(cell))))) for cell in cells]
    for row, cell, words in zip(values.rows.values(), cells, work, strict=True):
        if _FAILURE.search(words_of(cell)):
            row.setdefault("status", cell)
        if len(set(work)) > 1 and words:
            row.setdefault("settings", {})[words_of(header)] = words


def _normal(cell: str) -> str:
    return re.sub(r"^(\d+)\.0$", r"\1", cell.casefold())


def _why_ignored(values: Values, header: str, cells: list[str]) -> str | None:
    key, filled = meaning_of(header).key, [cell[:100] for cell in cells if cell]
    numeric = all(re.match(r"[-+~≈$€]?\d|baseline", cell.lower()) for cell in filled)
    if key == LABEL and not _names_the_work(header, filled):
        return "it only labels a run"
    measures = key in (MEASURE, "metric_value", STEPS_PER_SECOND, *TIMES, *RATES)
    if measures and numeric and not _is_capacity(header, filled):
        return "it only measures a run"
    if len(set(cells)) > 1 and _repeats_a_size(values, header, cells):
        return "it repeats the size of a run"
    if key == WORK or len(set(cells)) == 1:
        return None
    if all(map(_IDENTIFIER.fullmatch, filled)):
        return "it only labels a run"
    if _follows_the_speed(values, cells):
        return "it follows from the speed of a run"
    if len(set(filled)) < max(2, len(filled)):
        return None
    if _are_precise(filled):
        return "its values look like measurements"
    if _are_serial_numbers(filled, is_first=header == values.sheet.headers[0]):
        return "it only numbers the runs"
    return None


def _follows_the_speed(values: Values, cells: Sequence[str]) -> bool:
    """Says whether it is a speedup, an efficiency, a time or a cost, within the rows of each model."""
    if all(cell.isdecimal() for cell in cells if cell):  # a setting that grows with the ranks would pass
        return False
    by_model = defaultdict(list)
    for cell, row in zip(cells, values.rows.values(), strict=True):
        number = _NUMBER.fullmatch(cell[:100])
        if number and "failed" not in row and (value := float(number[1].replace(",", "."))):
            speed = row.get(RATES[0]) or 1 / row["seconds"]
            by_model[row.get("model")].append((value, speed, row.get("ranks", 1)))
    groups = [group for group in by_model.values() if len(group) > 1]
    # Two rows may agree by chance, unless the column is written as a ratio.
    enough = 2 if all(cell.endswith(("%", "x", "×")) for cell in cells if cell) else 3
    if sum(map(len, groups)) < enough:
        return False
    for of_speed, of_ranks in ((1, 0), (1, -1), (-1, 0), (-1, 1)):
        factors = [[v / (speed**of_speed * ranks**of_ranks) for v, speed, ranks in group] for group in groups]
        if all(max(each) < _ROUNDING * min(each) for each in factors):
            return True
    return False


def _are_precise(cells: Sequence[str]) -> bool:
    """People choose settings such as 0.1 or 0.75. Most measurements have more digits."""
    numbers = [_NUMBER.fullmatch(cell) for cell in cells]
    fractions = [number[1] for number in numbers if number and re.search("[.,]", number[1])]
    precise = [each for each in fractions if len(re.sub("[.,]", "", each).strip("0")) >= 3]
    return all(numbers) and 2 * len(precise) > len(cells)


def _are_serial_numbers(cells: Sequence[str], is_first: bool) -> bool:
    """These count the rows in the first column, or lie as close together as the numbers of jobs do."""
    if not all(cell.isdecimal() for cell in cells):
        return False
    numbers = [int(cell) for cell in cells]
    if is_first and numbers[0] <= 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return True
    close = min(numbers) > 999 and max(numbers) < 1.5 * min(numbers)
    return close and any(number % 8 and number % 10 for number in numbers)


def _names_the_work(header: str, cells: Sequence[str]) -> bool:
    """`Run` may count repeats, or name the variants that were run."""
    named = words_of(header) in ("run", "job", "job name", "model id", "config id")
    return named and len(set(cells)) < len(cells) and not all(map(_COUNTER.fullmatch, cells))


def _is_capacity(header: str, cells: Sequence[str]) -> bool:
    """A GPU's 40 or 80 GB, or a link's 100 Gbit/s, is hardware that was chosen."""
    chosen = re.search(
        r"\b(?:limit|cap|link|network|bandwidth|bank|buffer|budget|length|slots)\b|^gpu memory$",
        words_of(header),
    )
    round_numbers = all(re.fullmatch(r"\d+ ?[a-zA-Z/]*", cell) for cell in cells)
    return bool(chosen) and round_numbers and len(set(cells)) < len(cells)


def _repeats_a_size(values: Values, header: str, cells: Sequence[str]) -> bool:
    if all(not _SIZE_WORDS.sub("", words_of(cell)).strip() for cell in cells) and any(
        map(str.isalpha, "".join(cells))
    ):
        return True
    pairs = [(cell, row) for cell, row in zip(cells, values.rows.values(), strict=True) if cell]
    if not all(cell.isdecimal() and len(cell) < 10 for cell, _ in pairs):
        # A name such as resnet50-4gpu says no more than the size and the model.
        names = {(row.get("model"), _without_size(cell, row)) for cell, row in pairs}
        return len(names) == len({model for model, _ in names})
    key = meaning_of(header).key
    if key is None and not re.fullmatch(r"dp(?: size)?|data parallel(?: size)?", words_of(header)):
        return False
    # Such as the data-parallel size, or the cores of all nodes.
    follows = key in (*COUNTS, GPUS, WORKERS) or "dp" in words_of(header) or "data par" in words_of(header)
    shares = [{int(cell) / row.get(size, 1) for cell, row in pairs} for size in ("ranks", "nodes")]
    per_node = all(int(cell) * row.get("nodes", 1) == row.get("ranks") for cell, row in pairs)
    return follows and (per_node or any(len(each) == 1 for each in shares))


def _without_size(name: str, row: Mapping[str, Any]) -> str:
    sizes = "|".join(str(row.get(size, 1)) for size in ("ranks", "nodes", "ranks_per_node"))
    nouns = rf"(?:{GPU_WORDS}|nodes?|ranks?|[gn])"
    pattern = rf"(?<![\d.])(?:{sizes})[ _-]?{nouns}(?![a-z])|(?<![a-z]){nouns}[ _=-]?(?:{sizes})(?!\d)"
    return re.sub(pattern, "", name.lower())


def _read_subheadings(values: Values, peers: Sequence[list[int]]) -> None:
    """Lines such as `FP16` divide a table if it starts with one, or if the same sizes come after each."""
    sheet, lines = values.sheet, list(values.rows)
    cells = {cell for row in sheet.rows.values() for cell in row.values()}
    titles = {n: text for n, text in sheet.other_lines.items() if text not in cells and n < lines[-1]}
    under, title = {}, ""
    for line in sorted([*titles, *lines]):
        under[line] = title = titles.get(line, title)
    repeated = any(len({under[lines[n]] for n in group}) > 1 for group in peers)
    divided = len({under[line] for line in lines}) > 1 and (repeated or bool(under[lines[0]]))
    if divided:
        for line, row in values.rows.items():
            row.setdefault("settings", {})["part"] = under[line]
    for line, text in list(sheet.other_lines.items())[:10]:
        what = "starts a new curve" if divided and line in titles else "was skipped, because it is not a run"
        values.assume(None, f"line {line} ('{text[:40]}') {what}", "line_assumed")
