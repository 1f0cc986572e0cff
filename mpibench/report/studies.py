"""Runs the studies in analysis/. Each has `ORDER` and `study(runs, context)`, which may return None."""

from collections.abc import Sequence

from mpibench.bundled import bundled_files, load_module
from mpibench.report.content import Context, Section
from mpibench.results.run import Run


def run_studies(runs: Sequence[Run], context: Context) -> list[Section]:
    modules = sorted(map(load_module, bundled_files("analysis").values()), key=lambda module: module.ORDER)
    return [section for module in modules if (section := module.study(runs, context))]
