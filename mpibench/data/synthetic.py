"""Seeded data of the model's shape, with a pattern to learn. Its accuracy says nothing about real data."""

import math
from collections.abc import Callable

import numpy as np

from mpibench.data.samples import Dataset, Images, Samples, SparseRows, Text
from mpibench.workload.tasks import Adversarial, Classification, LanguageModelling, MaskedMultiLabel, Task

EPOCH_SIZE = 51_200  # an epoch goes round the pool of distinct samples as often as it takes
_POOL_SAMPLES = 10_240
_POOL_BYTES = 64 * 2**20
_PATTERNS = 10


def generate(task: Task, seed: int) -> Dataset:
    random = np.random.default_rng(seed)
    match task:
        case Classification(shape=shape, classes=classes):
            return _images(random, shape, min(classes, _PATTERNS))
        case Adversarial(shape=shape):
            return _images(random, shape, _PATTERNS)
        case LanguageModelling():
            return _text(random, task)
        case MaskedMultiLabel():
            return _sparse(random, task)
    raise TypeError(f"no synthetic data for {task}")


def _pools(draw: Callable[[int], Samples], bytes_per_sample: int) -> Dataset:
    train = max(64, min(_POOL_SAMPLES, _POOL_BYTES // bytes_per_sample))
    return Dataset(draw(train), draw(train // 10))


def _images(random: np.random.Generator, shape: tuple[int, ...], classes: int) -> Dataset:
    """Each class is a pattern of coarse blocks under noise."""
    blocks = [np.arange(side) * min(side, 7) // side for side in shape[:-1]] + [np.arange(shape[-1])]
    coarse = random.integers(128, size=(classes, *(axis[-1] + 1 for axis in blocks)), dtype=np.uint8)
    patterns = coarse[np.ix_(np.arange(classes), *blocks)]

    def draw(count: int) -> Images:
        labels = random.integers(classes, size=count)
        noise = np.frombuffer(random.bytes(count * math.prod(shape)), np.uint8).reshape(count, *shape)
        return Images(patterns[labels] + (noise >> 1), labels)

    return _pools(draw, math.prod(shape))


def _text(random: np.random.Generator, task: LanguageModelling) -> Dataset:
    """A Markov chain over the first 256 words: four times in five, a word has its fixed successor."""
    words = min(task.vocabulary, 256)
    successor = random.permutation(words)

    def draw(count: int) -> Text:
        tokens = random.integers(words, size=(task.context + 1, count), dtype=np.int32)
        for step in range(task.context):
            tokens[step + 1] = np.where(random.random(count) < 0.8, successor[tokens[step]], tokens[step + 1])
        return Text(np.ascontiguousarray(tokens.T))

    return _pools(draw, 4 * task.context)


def _sparse(random: np.random.Generator, task: MaskedMultiLabel) -> Dataset:
    """80 features a row, half of them those of the row's family; the family decides the labels."""
    nonzeros = min(80, task.features)
    band = task.features // nonzeros  # one column from each band, so that a row's columns are distinct
    family_columns = random.integers(band, size=(_PATTERNS, nonzeros))
    family_labels = random.choice(np.array([-1, 1], np.int8), (_PATTERNS, task.targets))

    def draw(count: int) -> SparseRows:
        family = random.integers(_PATTERNS, size=count)
        typical = random.random((count, nonzeros)) < 0.5
        columns = np.where(typical, family_columns[family], random.integers(band, size=typical.shape))
        columns += band * np.arange(nonzeros)
        measured = random.random((count, task.targets), np.float32) < max(0.1, 1 / task.targets)
        values = np.ones(columns.size, np.float32)
        return SparseRows(
            np.arange(count + 1) * nonzeros, columns.ravel(), values, family_labels[family] * measured
        )

    return _pools(draw, 12 * nonzeros + task.targets)
