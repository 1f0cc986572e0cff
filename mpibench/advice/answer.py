"""Puts the pieces together: every series' predictions, and for each kind of training what to request."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mpibench.advice.choice import choose
from mpibench.advice.critical_batch import CriticalBatch, critical_batch, learned_at_all
from mpibench.advice.options import Option, options_of
from mpibench.advice.predicting import predict
from mpibench.advice.prediction import FURTHEST, Declined, Prediction
from mpibench.advice.question import Question
from mpibench.advice.series import Series, series_of
from mpibench.advice.work import Work, why_not, work_for
from mpibench.report.content import Context
from mpibench.report.learning import Study, learning_studies
from mpibench.report.traits import Differences, Traits
from mpibench.results.run import Run
from mpibench.sweep.site import Site


@dataclass(frozen=True)
class Outlook:
    """One series at its measured sizes, and at those that were asked for."""

    series: Series
    measured: Sequence[Prediction]
    asked: Sequence[Prediction]
    declined: Sequence[Declined]


@dataclass(frozen=True)
class Answer:
    """For the series that differ only in ranks, threads and batch size."""

    name: str
    work: Work
    options: Sequence[Option]
    chosen: Mapping[str, Option]  # fastest, cheapest and recommended
    reason: str  # for the recommendation, or for there being none


@dataclass(frozen=True)
class Advice:
    outlooks: Sequence[Outlook]
    batches: Sequence[tuple[Study, CriticalBatch | str]]
    answers: Sequence[Answer]


def advise(runs: Sequence[Run], context: Context, question: Question, site: Site) -> Advice:
    outlooks = [_outlook(series, question) for series in series_of(runs, context, question, site)]
    batches = [(study, critical_batch(study)) for study in learning_studies(runs, context.target)]
    families: dict[Traits, list[Outlook]] = defaultdict(list)
    for outlook in outlooks:
        families[outlook.series.curve.baseline.without("threads")].append(outlook)
    by_model = defaultdict(list)
    for traits in families:
        by_model[dict(traits)["model"]].append(traits)
    answers = []
    for model, members in by_model.items():
        apart = Differences(members)
        for traits in members:
            name = ", ".join([model, *apart.of(traits)])
            answers.append(_answer(name, families[traits], batches, context, question))
    return Advice(outlooks, batches, answers)


def _outlook(series: Series, question: Question) -> Outlook:
    doublings = [series.largest * 2**n for n in range(1, FURTHEST.bit_length())]
    own = [series.curve.size(point) for point in series.curve.points]
    measured, asked = (
        [predict(series, n, question.what_if) for n in each]
        for each in (own, question.predict_at or doublings)
    )
    return Outlook(
        series,
        [each for each in measured if isinstance(each, Prediction)],
        [each for each in asked if isinstance(each, Prediction)],
        list({each.workers: each for each in (*measured, *asked) if isinstance(each, Declined)}.values()),
    )


def _answer(
    name: str,
    outlooks: Sequence[Outlook],
    batches: Sequence[tuple[Study, CriticalBatch | str]],
    context: Context,
    question: Question,
) -> Answer:
    family = [outlook.series for outlook in outlooks]
    study, found = _learning(family[0].curve.baseline.first, batches)
    fitted = found if isinstance(found, CriticalBatch) else None
    work = work_for(family, question, fitted or (learned_at_all(study) if study else None))
    if obstacle := why_not(work, family[0].curve.baseline.first, question):
        return Answer(name, work, (), {}, obstacle)
    if context.target and not fitted:
        missing = found or "no batch sweep of it was run with --epochs"
        return Answer(name, work, (), {}, f"the time to the target is unknown, as {missing}")
    options = options_of([(o.series, each) for o in outlooks for each in (*o.measured, *o.asked)], work)
    if not options:
        return Answer(name, work, (), {}, "none of its sizes could be worked out for this question")
    return Answer(name, work, options, *choose(options, question, context.cutoff))


def _learning(
    run: Run, batches: Sequence[tuple[Study, CriticalBatch | str]]
) -> tuple[Study | None, CriticalBatch | str | None]:
    """Speed that was measured on synthetic data goes with learning on real data, but not the reverse."""

    def network(each: Run) -> tuple[object, ...]:
        return each.model, each.settings.get("size"), each.workload.get("file_digest")

    own = run.settings.get("dataset")
    fitting = [
        (dataset != "synthetic", isinstance(found, CriticalBatch), n)
        for n, (study, found) in enumerate(batches)
        if network(study.example) == network(run)
        and own in ("synthetic", dataset := study.example.settings.get("dataset"))
    ]
    return batches[max(fitting)[-1]] if fitting else (None, None)
