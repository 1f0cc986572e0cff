"""A problem whose gradient noise scale is known exactly: softmax regression that stays at zero weights."""

import numpy as np

CLASSES = 4
MODEL = """
from mpibench.workload import Classification, Recipe, Workload
from mpibench.workload.layers import Dense, Flatten, Sequence

def workload():
    network = Sequence(Flatten(), Dense(4, init=1e-9))
    return Workload(Classification((4, 4, 1), 4), network, Recipe(lr=1e-12, batch_size=64))
"""
_random = np.random.default_rng(0)
LABELS = _random.integers(CLASSES, size=20_000)
PIXELS = (
    _random.integers(200, size=(len(LABELS), 16)) + 55 * (np.arange(16) % CLASSES == LABELS[:, None])
).astype(np.uint8)
INPUTS = PIXELS / 127.5 - 1
_errors, _with_bias = (
    1 / CLASSES - np.eye(CLASSES)[LABELS],
    np.pad(INPUTS, [(0, 0), (0, 1)], constant_values=1),
)
GRADIENTS = (_errors[:, :, None] * _with_bias[:, None]).reshape(len(LABELS), -1)  # of each sample
TRUTH = GRADIENTS.var(axis=0).sum() / np.square(GRADIENTS.mean(axis=0)).sum()


def write_problem(folder):
    """Returns the options that train on it."""
    (data := folder / "known").mkdir()
    for split, end in (("train", None), ("test", 64)):
        np.save(data / f"{split}-images.npy", PIXELS[:end].reshape(-1, 4, 4, 1))
        np.save(data / f"{split}-labels.npy", LABELS[:end])
    (folder / "known.py").write_text(MODEL)
    return f"--model {folder / 'known.py'} --dataset images --data-dir {data} --threads 1 --noise-scale"
