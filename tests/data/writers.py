"""Small data sets in the formats that users have."""

import gzip
import struct

import numpy as np
from PIL import Image


def noise(count, shape=(28, 28)):
    random = np.random.default_rng(count)
    return random.integers(256, size=(count, *shape), dtype=np.uint8), random.integers(10, size=count)


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.astype(np.uint8).tobytes()
    )


def write_mnist(folder, train, test, packed=False):
    folder.mkdir(parents=True, exist_ok=True)
    for split, arrays in (("train", train), ("t10k", test)):
        for kind, array in zip(("images-idx3", "labels-idx1"), arrays, strict=True):
            name = f"{split}-{kind}-ubyte" + (".gz" if packed else "")
            (folder / name).write_bytes(gzip.compress(idx(array), 1) if packed else idx(array))
    return folder


def write_images(folder, per_class, classes=("cat", "dog")):
    for name in classes:
        (folder / name).mkdir(parents=True)
        for number, pixels in enumerate(noise(per_class, (12, 16, 3))[0]):
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder
