"""What `mpibench data export` packs: a .npy file of images and one of labels, for each split."""

from pathlib import Path

import numpy as np

from mpibench.data.formats.files import Records, reading
from mpibench.data.samples import Dataset, Images
from mpibench.errors import BadInput

SPLITS = ("train", "test")


def files(folder: Path, split: str) -> tuple[Path, Path]:
    return folder / f"{split}-images.npy", folder / f"{split}-labels.npy"


def is_packed(folder: Path) -> bool:
    return files(folder, SPLITS[0])[0].is_file()


def read(folder: Path) -> Dataset:
    train, held_out = (_split(*files(folder, split)) for split in SPLITS)
    return Dataset(train, held_out, folder)


def _split(images_path: Path, labels_path: Path) -> Images:
    with reading(images_path):
        images = np.load(images_path, mmap_mode="r")
    with reading(labels_path):
        labels = np.load(labels_path)
    if images.dtype != np.uint8 or images.shape[3:] not in ((1,), (3,)) or not images.flags.c_contiguous:
        raise BadInput(
            f"{images_path} must hold bytes of shape (samples, height, width, 1 or 3), in C order."
        )
    if labels.shape != images.shape[:1] or labels.dtype.kind not in "iu":
        raise BadInput(f"{labels_path} must hold a whole number for each of the {len(images)} images.")
    return Images(Records((images_path,), images.shape[:1], images.shape[1:], images.offset), labels)
