"""Numbers as people read them."""

import math
from collections.abc import Iterable


def number(value: float) -> str:
    """Shows at least three significant digits, and never an exponent."""
    if not math.isfinite(value) or value == 0:
        return f"{value:g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def large_number(amount: float) -> str:
    for name, unit in (("trillion", 1e12), ("billion", 1e9), ("million", 1e6)):
        if amount >= unit:
            return f"{amount / unit:.3g} {name}"
    return number(amount)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 'es' if noun.endswith(('launch', 'batch')) else 's'}"


def listed(*parts: object) -> str:
    """With commas between them, and without those that are empty."""
    return ", ".join(str(part) for part in parts if part)


def period(times: Iterable[str]) -> str:
    """Returns the first and the last day of these ISO 8601 times, or their only day."""
    days = sorted({time[:10] for time in times if time})
    return f"{days[0]} to {days[-1]}" if len(days) > 1 else "".join(days)


def valid_text(text: str) -> str:
    """A path may hold bytes that are not UTF-8. They are shown as escapes."""
    return text.encode(errors="backslashreplace").decode()


def quality(metric: str, value: float, dataset: str) -> str:
    return f"{metric} {metric_value(metric, value)}{' on synthetic data' if dataset == 'synthetic' else ''}"


def metric_value(metric: str, value: float) -> str:
    return f"{value:.1%}" if metric == "accuracy" else number(value)
