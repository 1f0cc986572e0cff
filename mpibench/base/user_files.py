"""Reads the small text files that users write, and names the file and the key of any mistake."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from mpibench.errors import BadInput

LIMIT_BYTES = 2**20
MOST_DIGITS, _DEEPEST_KEY = 100, 16
_LONGEST_NAME_BYTES, _LONGEST_PATH_BYTES = 255, 3800  # Linux allows 4095, and we add names of our own
LONG_NUMBER = re.compile(rf"(?<![\w.])(?:[\d_]{{{MOST_DIGITS + 1}}}|0[xob][\da-fA-F_]{{{MOST_DIGITS + 1}}})")
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(
    rf"(?:^|[{{,\[])[ \t]*+(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{_DEEPEST_KEY}}}", re.MULTILINE
)


def user_path(text: str | os.PathLike[str]) -> Path:
    """Expands `~`, and refuses a path that no file system could hold."""
    path, shown = Path(text), str(text)[:60]
    if str(path).startswith("~"):
        home = os.path.expanduser(path.parts[0])  # noqa: PTH111 (Path's raises if there is no such user)
        if not os.access(home, os.F_OK) and (home != path.parts[0] or len(path.parts) > 1):
            raise BadInput(f"the path {shown} starts with {path.parts[0]}, which is not a home folder here.")
        path = Path(home, *path.parts[1:])
    if max(map(len, bytes(path).split(b"/"))) > _LONGEST_NAME_BYTES or len(bytes(path)) > _LONGEST_PATH_BYTES:
        raise BadInput(
            f"the path {shown}... is too long. The limit is {_LONGEST_NAME_BYTES} bytes for each name in it, "
            f"and {_LONGEST_PATH_BYTES:,} bytes in total."
        )
    return path


def check_numbers(text: str, where: object) -> str:
    if LONG_NUMBER.search(text):
        raise BadInput(f"{where} has a number that is longer than the limit of {MOST_DIGITS} digits.")
    return text


def read_text(path: Path, limit_bytes: int = LIMIT_BYTES) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(limit_bytes + 1)
        if len(content) > limit_bytes:
            raise BadInput(f"{path} is larger than the limit of {limit_bytes // 2**20} MiB.")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    text = check_numbers(read_text(path), path)
    if _DEEP_KEY.search(text) or re.search(rf"(?:[\[{{]\s*+(?:[\w.-]++\s*+=\s*+)?){{{_DEEPEST_KEY}}}", text):
        raise BadInput(f"{path} has a key or a value that is nested deeper than the limit of {_DEEPEST_KEY}.")
    try:
        return tomllib.loads(text + "\n")  # so that the last line has a number too
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not valid TOML: {error}.") from None


def check_keys(table: Any, known: Iterable[str], where: str) -> Mapping[str, Any]:
    if not isinstance(table, dict):
        raise BadInput(f"{where} must be a table of keys, not {table!r}.")
    names = list(known)
    for key in table:
        if key not in names:
            nearest = difflib.get_close_matches(key.lower().replace("-", "_"), names, n=1, cutoff=0.5)
            hint = f"Did you mean '{nearest[0]}'?" if nearest else f"The keys are: {', '.join(names)}."
            raise BadInput(f"{where}: unknown key '{key}'. {hint}")
    return table


def converted(value: Any, kind: Any, where: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        limit = re.search(r"Expected `int` <= (\d+)", str(error))
        cause = f"the limit is {int(limit[1]):,}" if limit else str(error).replace(" | null", "")
        if get_origin(kind) is Literal:
            cause = f"the values are {', '.join(map(str, get_args(kind)))}"
        raise BadInput(f"{where} cannot be {repr(value)[:200]}: {cause}.") from None


def one_of(*names: str) -> Any:
    """The type that admits these names, for a list that is known only at run time."""
    return Literal[names]
