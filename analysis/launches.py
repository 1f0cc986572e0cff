"""Every launch: those that failed or were flagged, and what is needed to repeat the others."""

from collections.abc import Sequence

import msgspec

from mpibench.report.content import (
    Column,
    Context,
    Row,
    Section,
    Table,
    text_column,
    whole_column,
)
from mpibench.results.run import INVALIDATING, Clock, Run
from mpibench.wording import count, quality

ORDER = 90


def study(runs: Sequence[Run], context: Context) -> Section:
    runs = sorted(runs, key=lambda run: (run.model, run.world_size, run.started))
    excluded = [{**_identity(run), "reason": _why_excluded(run)} for run in runs if not run.valid]
    warnings = [
        {**_identity(run), "flag": flag, "explanation": explanation}
        for run in runs
        for flag, explanation in run.flags.items()
        if flag not in INVALIDATING
    ]
    versions = sorted({(name, version) for run in runs for name, version in run.software.items()})
    identity = text_column("name", "file"), whole_column("ranks", "ranks")
    launch_columns = (
        *identity,
        whole_column("measured_steps", "steps"),
        Column("seconds", "time (s)"),
        text_column("clock", "clock"),
        Column("startup_seconds", "start-up (s)"),
        Column("samples_per_second", "samples/s"),
        text_column("quality", "quality"),
    )
    failed = [msgspec.structs.asdict(failure) for failure in context.failures]
    failure_columns = (
        text_column("point", "point"),
        whole_column("repeat", "repeat"),
        text_column("reason", "why"),
    )
    tables = [
        Table(
            "failed", "Launches that left no result", (*failure_columns, text_column("log", "log")), failed
        ),
        Table("excluded", "Kept off the curves", (*identity, text_column("reason", "why")), excluded),
        Table(
            "warnings", "Warnings", (*identity, text_column("explanation", "warning")), warnings, (), False
        ),
        Table(
            "runs",
            "All launches",
            launch_columns,
            [_launch(run, context.clock) for run in runs],
            on_terminal=False,
        ),
        Table(
            "software",
            "Software",
            (text_column("name", "name"), text_column("version", "version")),
            [{"name": name, "version": version} for name, version in versions],
            on_terminal=False,
        ),
    ]
    findings = [f"Kept off the curves: {count(len(excluded), 'launch')} of {len(runs)}."] if excluded else []
    findings += [f"No result from {count(len(failed), 'launch')}."] if failed else []
    pictures = [
        (f"Images generated at the end of {_identity(run)['name']}.", run.samples)
        for run in sorted(runs, key=lambda run: -run.samples_trained("process"))
        if run.samples is not None
    ]
    return Section("Launches", findings, tables, pictures=pictures[:4])


def _identity(run: Run) -> Row:
    name = run.path.name if run.path else run.started
    return {"file": str(run.path), "name": name, "model": run.model, "ranks": run.world_size}


def _why_excluded(run: Run) -> str:
    reasons = [run.flags[name] for name in INVALIDATING if name in run.flags]
    return "; ".join(reasons) or (
        f"its status is {run.status}" if run.measured_steps else "no step was measured"
    )


def _launch(run: Run, clock: Clock) -> Row:
    timed = run.seconds(clock) > 0
    metric = float(run.epochs.metric[-1]) if len(run.epochs.metric) else None
    dataset = run.settings.get("dataset", "")
    return {
        **_identity(run),
        "status": run.status,
        "started": run.started,
        "command": run.command,
        "framework": run.framework,
        "sync": run.sync,
        "dataset": dataset,
        "hardware": run.hardware_name,
        "nodes": run.nodes,
        "threads": run.threads,
        "batch_size": run.batch_size,
        "global_batch_size": run.global_batch_size,
        "measured_steps": run.measured_steps,
        "clock": "process" if run.is_command else clock,
        "seconds": run.seconds(clock) if timed else None,
        "samples_per_second": run.samples_per_second(clock) if timed and not run.is_command else None,
        "startup_seconds": float(run.ranks.startup_seconds.max()),
        "metric": run.metric,
        "metric_value": metric,
        "quality": None if metric is None else quality(run.metric, metric, dataset),
        "flags": sorted(run.flags),
    }
