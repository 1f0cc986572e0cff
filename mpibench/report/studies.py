"""Runs the studies in analysis/. Each has `ORDER` and `study(runs, context)`, which may return None."""

from collections.abc import Sequence

from mpibench.bundled import bundled_files, load_module
from mpibench.report.content import Context, Section
from mpibench.results.run import Run


def run_studies(runs: Sequence[Run], context: Context, only: Sequence[str] = ()) -> list[Section]:
    files = [path for name, path in bundled_files("analysis").items() if name in only or not only]
    modules = sorted(map(load_module, files), key=lambda module: module.ORDER)
    return [section for module in modules if (section := module.study(runs, context))]
