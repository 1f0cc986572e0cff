"""Which of the options to recommend, and why."""

import math
from collections.abc import Sequence

from mpibench.advice.options import Option
from mpibench.base.formatting import count, duration, number
from mpibench.config.question import Question


def choose(options: Sequence[Option], question: Question, cutoff: float) -> tuple[dict[str, Option], str]:
    """The fastest, the cheapest and the recommended, with the reason for the last or for its absence."""
    fastest = min(options, key=lambda option: option.time)
    cheapest = min(options, key=lambda option: option.time * option.charged_devices)
    chosen = {"fastest": fastest, "cheapest": cheapest}
    deadline, budget = question.deadline_seconds, question.budget_hours
    if not (deadline or budget):
        best = min(
            (option for option in options if option.efficiency >= cutoff), key=lambda option: option.time
        )
        return chosen | {"recommended": best}, (
            f"the fastest job with an efficiency of at least {cutoff:.0%}"
        )
    if not (fastest.seconds and cheapest.charged_hours):
        return chosen, (
            "a deadline or a budget can only be checked if the amount of work is known. Give --epoch-size "
            "and --epochs"
        )
    named = [f"the deadline of {duration(deadline)}"] if deadline else []
    limits = " and ".join(
        named + ([f"the budget of {budget:g} {fastest.device_name}-hours"] if budget else [])
    )
    fitting = [
        option
        for option in options
        if option.seconds and option.seconds[2] <= (deadline or math.inf)
        if option.charged_hours and option.charged_hours[2] <= (budget or math.inf)
    ]
    if not fitting:
        return chosen, (
            f"nothing meets {limits}. The fastest choice, on "
            f"{count(fastest.devices, fastest.device_name)}, may take {duration(fastest.seconds[2])}. "
            f"The cheapest may cost {number(cheapest.charged_hours[2])} {cheapest.device_name}-hours"
        )
    best = min(fitting, key=lambda option: option.time * (option.charged_devices if deadline else 1))
    return chosen | {"recommended": best}, (
        f"the {'cheapest' if deadline else 'fastest'} job that meets {limits}, even at the slow end of "
        "its interval"
    )
