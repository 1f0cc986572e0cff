"""LARS and LAMB take the steps of their papers."""

import numpy as np
import pytest

from mpibench.workload import Classification, Workload
from mpibench.workload.layers import Dense, Flatten, Sequence
from tests.support.needs import exhaustive, need_modules
from tests.support.trainers import distance, make_trainer, synthetic_batches

WORKLOAD = Workload(Classification((3, 3, 1), 4), Sequence(Flatten(), Dense(5), Dense(4)))
RATES, DECAY, TRUST = (0.01, 0.05, 0.1, 0.03, 0.02), 0.1, 0.3
norm = np.linalg.norm


def gradients(weights, pixels, labels):
    first, first_bias, second, second_bias = weights
    inputs = pixels.reshape(len(pixels), -1) / 127.5 - 1
    hidden = inputs @ first.T + first_bias
    odds = np.exp(hidden @ second.T + second_bias)
    errors = (odds / odds.sum(1, keepdims=True) - np.eye(4)[labels]) / len(labels)
    return [(errors @ second).T @ inputs, (errors @ second).sum(0), errors.T @ hidden, errors.sum(0)]


def lars(w, g, state, rate, step):
    """Algorithm 1 of arXiv:1708.03888."""
    if w.ndim > 1:
        g = TRUST * norm(w) / (norm(g) + DECAY * norm(w)) * (g + DECAY * w)
    state["v"] = 0.9 * state.get("v", 0) + rate * g
    return w - state["v"]


def lamb(w, g, state, rate, step):
    """Algorithm 2 of arXiv:1904.00962."""
    state["m"], state["v"] = 0.9 * state.get("m", 0) + 0.1 * g, 0.999 * state.get("v", 0) + 0.001 * g**2
    r = state["m"] / (1 - 0.9**step) / (np.sqrt(state["v"] / (1 - 0.999**step)) + 1e-6)
    return w - rate * (norm(w) / norm(r + DECAY * w) * (r + DECAY * w) if w.ndim > 1 else r)


@pytest.mark.parametrize("formula", [lars, lamb])
@pytest.mark.parametrize(
    ("framework", "tuning"), [("torch", "tuned"), ("torch", "stock"), ("tensorflow", "tuned")]
)
def test_each_step_is_the_papers(framework, tuning, formula):
    given = {
        "optimizer": formula.__name__,
        "weight_decay": DECAY,
        "trust_coefficient": TRUST,
        "momentum": 0.9,
    }
    trainer = make_trainer(framework, "own", WORKLOAD, tuning=tuning, **given)
    weights, states = [each.astype(float) for each in trainer.weights()], [{} for _ in range(4)]
    for step, (rate, batch) in enumerate(zip(RATES, synthetic_batches(WORKLOAD.task, 16, 5), strict=True), 1):
        trainer.step([batch], rate)
        weights = [
            formula(*each, rate, step)
            for each in zip(weights, gradients(weights, *batch), states, strict=True)
        ]
        for found, expected in zip(trainer.weights(), weights, strict=True):
            assert distance([found], [expected]) < 2e-5


@pytest.mark.parametrize(
    ("model", "optimizer"), [("gpt", "lamb"), exhaustive("resnet56", "lars"), exhaustive("lstm", "lars")]
)
def test_both_frameworks_exclude_the_same_weights(model, optimizer):
    size = {"gpt": {"vocabulary": 50, "context": 8, "width": 16, "depth": 1}}.get(model, {})
    changes = []
    for framework in ("torch", "tensorflow"):
        trainer = make_trainer(framework, model, size=size, optimizer=optimizer, weight_decay=0.1)
        before = [each.copy() for each in trainer.weights()]
        trainer.step(synthetic_batches(trainer._setup.workload.task, 4), 0.01)
        changes.append([new - old for new, old in zip(trainer.weights(), before, strict=True)])
    assert distance(*changes) < 0.02


@pytest.mark.parametrize("optimizer", ["lars", "lamb"])
def test_a_layer_of_zeros_starts_to_learn_and_a_layer_norm_of_any_shape_is_excluded(optimizer):
    need_modules("torch")
    from torch import nn

    def network():
        layers = nn.Sequential(nn.LayerNorm((1, 3, 3)), nn.Flatten(), nn.Linear(9, 4))
        nn.init.zeros_(layers[2].weight)
        return layers

    trainer = make_trainer(
        "torch", "own", Workload(WORKLOAD.task, network), optimizer=optimizer, weight_decay=1
    )
    trainer.step(synthetic_batches(WORKLOAD.task, 16), 0.1)
    scale, _, weight, _ = trainer.weights()
    assert (scale == 1).all()  # its gradient is zero, so only decay could change it
    assert 0 < norm(weight) < np.inf


def test_every_exchange_takes_the_steps_of_one_process(shell):
    common = "--model lenet --global-batch-size 32 --steps 6 --warmup-steps 0 --threads 1 --lr-scaling none"
    optimizers = ["--optimizer lars", "--optimizer lamb --lr 0.01"]
    alone = shell.train_each([f"{common} {each} --sync none" for each in optimizers])
    exchanges = ["mpi", "ddp", "fsdp", "fsdp --sharding hybrid", "horovod"]
    runs = shell.train_each(
        [f"{common} {each} --sync {sync}" for sync in exchanges for each in optimizers], ranks=2
    )
    for run, expected in zip(runs, alone * len(exchanges), strict=True):
        assert run.valid
        np.testing.assert_allclose(run.steps.loss, expected.steps.loss, atol=1e-4)
