"""The request of a proposal, in prose for a reviewer."""

from datetime import UTC, datetime

from mpibench.advice.candidates import Option
from mpibench.advice.job_script.script import time_limit
from mpibench.advice.recommendation import Recommendation
from mpibench.base.formatting import count, large_number, number
from mpibench.base.units import duration
from mpibench.report.advice.predictions import declined_findings
from mpibench.report.advice.requests import caveats_of, left_out_findings


def request_paragraphs(recommendation: Recommendation) -> list[str]:
    choice = recommendation.choice
    caveats = [*left_out_findings(recommendation), *recommendation.memory_findings]
    caveats += declined_findings(recommendation.forecasts)
    if job := choice.chosen.get("recommended"):
        request = _request(recommendation, job)
        caveats = [*caveats_of(recommendation, job), *caveats]
    else:
        request = f"No size is requested, because {choice.reason}."
        caveats = [choice.open_question, *caveats]
    paragraphs = [f"Prepared on {datetime.now(UTC):%Y-%m-%d}. {request}"]
    if text := " ".join(filter(None, caveats)).replace("`", ""):
        paragraphs.append(f"Caveats: {text}")
    return paragraphs


def _request(recommendation: Recommendation, job: Option) -> str:
    run, nodes, kind = job.point.first, job.prediction.nodes, job.device_name
    devices = count(job.allocation.charged_devices, kind)
    model = run.model + (f", a model of {large_number(run.parameters)} parameters," if run.parameters else "")
    if nodes:
        devices = f"{count(nodes, 'node')} ({devices} in all)"
    words = f"We request {devices} to train {model} "
    words += f"for {recommendation.work.describe(run)}. The job has {count(job.ranks, 'rank')}"
    words += f" and a global batch size of {job.global_batch_size:,}. " if job.global_batch_size else ". "
    if job.efficiency:
        basis = "measured" if job.prediction.measured else "predicted"
        words += f"Its {basis} parallel efficiency is {job.efficiency[0]:.0%}. "
    minutes, margin = time_limit(job, is_timed=True)
    if not (job.seconds and minutes) or recommendation.work.is_only_a_unit:
        return f"{words}The length of the training was not given, so no total is stated."
    expected, low, high = map(duration, job.seconds)
    totals = [f"{number(minutes / 60 * job.allocation.charged_devices)} {kind}-hours"]
    if nodes:
        totals.insert(0, f"{number(minutes / 60 * nodes)} node-hours")
    return (
        f"{words}We expect it to take {expected}, with a 90% interval of {low} to {high}. The request starts "
        f"from the upper end of that interval. {margin} That gives a wall time of {duration(60 * minutes)}, "
        f"and a total of {', or '.join(totals)}."
    )
