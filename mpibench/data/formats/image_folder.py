"""Image files: a folder per class, optionally under train/ and val/; or, for a GAN, any folder."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mpibench.data.formats import packed
from mpibench.data.formats.files import visible
from mpibench.data.samples import Dataset, Images, hold_out_a_tenth
from mpibench.errors import BadInput
from mpibench.workload.tasks import Adversarial, Classification, Task

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
_HELD_OUT = ("val", "valid", "validation", "test")


@dataclass(frozen=True)
class ImageFiles:
    """Each is scaled to cover the network's input, and cropped to its centre."""

    folder: Path
    names: np.ndarray  # paths below the folder, as bytes: far smaller than a million Path objects
    image_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.names), *self.image_shape)

    @property
    def paths(self) -> list[Path]:
        return [self.folder / os.fsdecode(name) for name in self.names]

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return np.stack([self._decode(self.folder / os.fsdecode(name)) for name in self.names[indices]])

    def _decode(self, path: Path) -> np.ndarray:
        height, width, channels = self.image_shape
        try:
            with Image.open(path) as file:
                image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.mode == "P":
                image = image.convert("RGBA")  # Pillow warns when a palette's transparency is dropped at once
            image = image.convert("L" if channels == 1 else "RGB")
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise BadInput(f"cannot read the image {path} ({error}). Remove or replace it.") from None
        fitted = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
        return np.asarray(fitted).reshape(self.image_shape)


def read(name: str, place: Path, task: Task) -> Dataset:
    assert isinstance(task, Classification | Adversarial)
    if not place.is_dir():
        raise BadInput(f"{place} is a file, not a folder of images. If it is an archive, unpack it first.")
    if packed.is_packed(place):
        return packed.read(place)
    folders = {path.name.lower(): path for path in visible(place) if path.is_dir()}
    labelled = isinstance(task, Classification)
    train = _list(folders.get("train", place), labelled)
    classes = sorted(set(train.values()))
    held_out_folder = next((folders[n] for n in _HELD_OUT if n in folders and "train" in folders), None)
    if held_out_folder:
        held_out = _list(held_out_folder, labelled)
        if strangers := sorted(set(held_out.values()) - set(classes)):
            raise BadInput(f"{held_out_folder} has the class '{strangers[0]}', which train/ lacks.")
    else:
        files = list(train.items())
        train, held_out = (dict(files[i] for i in indices) for indices in hold_out_a_tenth(len(files)))
    if labelled and len(classes) < 2:
        raise BadInput(
            f"{place} has one class, '{classes[0]}'. Give the folder that holds a folder per class."
        )
    number = {label: index for index, label in enumerate(classes)}

    def split(files: dict[Path, str]) -> Images:
        names = np.array([bytes(path.relative_to(place)) for path in files], np.bytes_)
        return Images(
            ImageFiles(place, names, task.shape), np.array([number[c] for c in files.values()], int)
        )

    return Dataset(split(train), split(held_out), place)


def _list(folder: Path, labelled: bool) -> dict[Path, str]:
    """Each image with its class, which is the name of the first folder below."""
    images = _images_below(folder)
    if not images:
        raise BadInput(f"{folder} holds no images ({', '.join(_SUFFIXES)}). Check --data-dir.")
    if not labelled:
        return dict.fromkeys(images, "")
    if loose := [path for path in images if path.parent == folder]:
        raise BadInput(f"{loose[0]} is in no class. Put each image in a folder named after its class.")
    return {path: path.parts[len(folder.parts)] for path in images}


def _images_below(folder: Path) -> list[Path]:
    images = []
    for path in visible(folder):
        if path.suffix.lower() in _SUFFIXES:  # by name first: a stat for each file is slow on Lustre
            images.append(path)
        elif path.is_dir():
            images += _images_below(path)
    return images
