"""Derives command-line flags from the declarations in settings.py."""

import argparse
import math
from collections.abc import Collection, Mapping
from typing import Any, get_args

import msgspec
import msgspec.inspect as types

from mpibench.errors import BadInput
from mpibench.settings import Settings

_FIELDS = {field.name: field for field in msgspec.structs.fields(Settings)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    """Flags that are not given stay out of the namespace, so that Settings alone holds the defaults."""
    group: Any = parser
    for name, field in _FIELDS.items():
        about, kind = get_args(field.type)[-1], kind_of(name)
        if only and name not in only:
            continue
        if about.extra["heading"] and not only:
            group = parser.add_argument_group(about.extra["heading"])
        options: dict[str, Any] = {
            "metavar": about.extra["metavar"],
            "help": about.description.replace("%", "%%"),
        }
        if field.default not in (None, msgspec.NODEFAULT):
            options["help"] += f" (default: {field.default})"
        if isinstance(kind, types.LiteralType):
            options["choices"] = kind.values
        elif isinstance(kind, types.BoolType):
            options = {"action": "store_true", "help": about.description}
        elif isinstance(kind, types.DictType):
            options["action"] = "append"
        group.add_argument(flag(name), default=argparse.SUPPRESS, **options)


def settings_from_flags(given: Mapping[str, Any], own_program: bool = False) -> Settings:
    settings = Settings(**{name: parse_value(name, given[name]) for name in _FIELDS if name in given})
    settings.check(own_program)
    return settings


def parse_value(name: str, given: Any) -> Any:
    text = ",".join(given) if isinstance(given, list) else given
    try:
        return msgspec.convert(_parse(kind_of(name), text), _FIELDS[name].type)
    except (msgspec.ValidationError, ValueError):
        raise BadInput(f"{flag(name)} takes {expected(name)}, not '{text}'.") from None


def _parse(kind: types.Type, text: Any) -> Any:
    match kind:
        case types.FloatType() if text.strip().endswith("%"):
            return _number(text.strip()[:-1]) / 100
        case types.IntType() | types.FloatType():
            return _number(text)
        case types.VarTupleType():
            return [_number(word) for word in text.split(",")]
        case types.DictType():
            pairs = (pair.partition("=") for pair in text.split(","))
            return {name.strip(): _number(word) for name, _, word in pairs}
    return text


def _number(text: str) -> int | float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return int(value) if value.is_integer() else value


def expected(name: str) -> str:
    """The values that a setting takes, in words."""
    match kind_of(name):
        case types.IntType(ge=least):
            return f"a whole number, {least} or more"
        case types.FloatType(gt=0, lt=1):
            return "a fraction or a percentage, such as 0.02 or 2%"
        case types.FloatType(gt=above, lt=below):
            return "a number " + ("above 0" if above == 0 else "from 0 to below 1" if below else "from 0 up")
        case types.VarTupleType():
            return "whole numbers such as 0,2"
        case _:
            example = "cycle_ms=2,yield=0" if name == "knobs" else "depth=4,width=256"
            return f"names with numbers, such as {example}"


def kind_of(name: str) -> types.Type:
    described = types.type_info(_FIELDS[name].type)
    kind = described.type if isinstance(described, types.Metadata) else described
    return kind.types[0] if isinstance(kind, types.UnionType) else kind


def shown(value: Any) -> str:
    """A value as a flag takes it."""
    if isinstance(value, dict):
        return ",".join(f"{name}={number}" for name, number in value.items())
    if isinstance(value, tuple):
        return ("," if all(isinstance(each, int) for each in value) else " ").join(map(str, value))
    return str(value)


def flag_words(values: Mapping[str, Any]) -> list[str]:
    """As --flag=value, since a value may begin with a dash, and mpirun takes a lone colon for its own."""
    return [
        flag(key) if value is True else f"{flag(key)}={shown(value)}"
        for key, value in values.items()
        if value is not False and value != {}
    ]
