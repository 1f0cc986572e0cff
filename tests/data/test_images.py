import io
import os
import pickle
import tarfile

import numpy as np
import pytest
from PIL import Image

from mpibench.data.catalogue import open_dataset
from mpibench.errors import BadInput
from mpibench.workload import Adversarial, Classification
from tests.data.writers import idx, noise, write_images, write_mnist
from tests.support.needs import FASHION_MNIST, need_fashion_mnist

TASK = Classification((8, 8, 3), 10)
TRAIN, TEST = noise(30), noise(7)


def opened(name, place, task=TASK):
    return open_dataset(name, place and str(place), task, 0)


def assert_holds(samples, images, labels):
    order = np.array([3, 4, 5, len(labels) - 1, 0, 0])
    pixels, found = samples.take(order)
    assert len(samples) == len(labels)
    np.testing.assert_array_equal(pixels, images[order].reshape(pixels.shape))
    np.testing.assert_array_equal(found, labels[order])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("below", ["", "mnist", "MNIST/raw"])
def test_idx_files_are_found_gzipped_or_not_and_as_torchvision_leaves_them(tmp_path, below, packed):
    write_mnist(tmp_path / below, TRAIN, TEST, packed)
    write_mnist(tmp_path / "FashionMNIST/raw", TEST, TRAIN)
    dataset = opened("mnist", tmp_path)
    assert_holds(dataset.train, *TRAIN)
    assert_holds(dataset.held_out, *TEST)
    assert len(opened("fashion-mnist", tmp_path).train) == 7


@pytest.mark.parametrize("rename", [lambda name: name + ".gz", lambda name: name.replace("-idx", ".idx")])
def test_idx_files_are_found_as_browsers_and_archivers_name_them(tmp_path, rename):
    for path in list(write_mnist(tmp_path, TRAIN, TEST).iterdir()):
        path.rename(path.with_name(rename(path.name)))
    assert_holds(opened("mnist", tmp_path).train, *TRAIN)


def test_keras_downloads_are_found_with_no_folder_given(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setenv("MPIBENCH_DATA", str(tmp_path / "none"))
    write_mnist(tmp_path / "datasets/fashion-mnist", TEST, TEST, packed=True)
    np.savez(
        tmp_path / "datasets/mnist.npz", x_train=TRAIN[0], y_train=TRAIN[1], x_test=TEST[0], y_test=TEST[1]
    )
    assert_holds(opened("mnist", None).train, *TRAIN)
    assert_holds(opened("fashion-mnist", None).train, *TEST)


def test_fashion_mnist_under_mnists_name_is_flagged():
    need_fashion_mnist()
    assert "are fashion-mnist, not mnist" in opened("mnist", FASHION_MNIST).warning
    real = opened("fashion-mnist", FASHION_MNIST)
    assert (real.warning, list(np.bincount(real.train.labels))) == (None, [6000] * 10)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kept", [0, 3, 12, -1])
@pytest.mark.parametrize("file", ["train-images*", "t10k-labels*"])
def test_a_truncated_idx_file_is_named(tmp_path, packed, kept, file):
    (path,) = write_mnist(tmp_path, TRAIN, TEST, packed).glob(file)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(BadInput, match=f"{path.name} is truncated"):
        opened("mnist", tmp_path)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "lacks train-labels-idx1-ubyte"),
        (idx(TEST[1]), "has 30 images, but train-labels-idx1-ubyte has 7 labels"),
        (idx(np.full(30, 25)), "labels out of range.*--size classes=26"),
        (b"<html>403 Forbidden</html>", "not an IDX file"),
    ],
    ids=["missing", "count", "range", "html"],
)
def test_wrong_labels_are_refused(tmp_path, labels, message):
    path = write_mnist(tmp_path, TRAIN, TEST) / "train-labels-idx1-ubyte"
    path.write_bytes(labels) if labels else path.unlink()
    with pytest.raises(BadInput, match=message):
        opened("mnist", tmp_path)


CIFAR = noise(24, (32, 32, 3))


def python2_pickle(rows, labels):
    """As the original archive has it: protocol 2, with byte strings that Python 3 cannot write."""

    def text(value):
        return b"T" + len(value).to_bytes(4, "little") + value

    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\x00K\x01\x87R(K\x03" + text(b"|") + b"NNNK\x00K\x00K\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + text(b"b") + b"\x87R"
    state = (
        b"(K\x01K" + bytes([len(rows)]) + b"M\x00\x0c\x86" + dtype + b"\x89" + text(rows.tobytes()) + b"tb"
    )
    listed = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\x02}(" + text(b"data") + array + state + text(b"labels") + listed + b"u."


def cifar_files(version):
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    for n, name in enumerate(names):
        rows = CIFAR[0][4 * n : 4 * n + 4].transpose(0, 3, 1, 2).reshape(4, -1)
        labels = CIFAR[1][4 * n : 4 * n + 4].tolist()
        if version == "binary":
            yield (
                f"cifar-10-batches-bin/{name}.bin",
                np.column_stack([labels, rows]).astype(np.uint8).tobytes(),
            )
        elif version == "python2":
            yield f"cifar-10-batches-py/{name}", python2_pickle(rows, labels)
        else:
            yield f"cifar-10-batches-py/{name}", pickle.dumps({"data": rows, "labels": labels}, version)


def write_cifar(folder, version):
    for name, content in cifar_files(version):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return (folder / name).parent


@pytest.mark.parametrize("version", ["binary", "python2", 2, 4, 5])
@pytest.mark.parametrize("packed", [False, True])
def test_cifar10_reads_the_same_in_every_form(tmp_path, version, packed):
    if packed:
        with tarfile.open(
            tmp_path / f"cifar-10-{'binary' if version == 'binary' else 'python'}.tar.gz", "w:gz"
        ) as tar:
            for name, content in cifar_files(version):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    else:
        write_cifar(tmp_path, version)
    dataset = opened("cifar10", tmp_path)
    assert_holds(dataset.train, CIFAR[0][:20], CIFAR[1][:20])
    np.testing.assert_array_equal(dataset.held_out.take(np.arange(4))[0], CIFAR[0][20:])


def test_a_cifar_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (write_cifar(tmp_path, 4) / "data_batch_2").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(BadInput, match=r"data_batch_2 .* asks to run posix.mkdir"):
        opened("cifar10", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("version", ["binary", "python2"])
def test_a_truncated_or_missing_cifar_batch_is_named(tmp_path, version):
    (path,) = write_cifar(tmp_path, version).glob("data_batch_3*")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(BadInput, match=f"{path.name} is truncated"):
        opened("cifar10", tmp_path)
    path.unlink()
    with pytest.raises(BadInput, match="lacks data_batch_3"):
        opened("cifar10", tmp_path)


def test_an_image_folder_as_people_have_it_just_works(tmp_path):
    write_images(tmp_path / "Val", 1, classes=["grey"])
    write_images(tmp_path / "train", 1, classes=["colour"])
    grey = tmp_path / "train/grey"
    (grey / "deeper").mkdir(parents=True)
    Image.new("L", (5, 9), 100).save(grey / "a.PNG")
    Image.new("RGBA", (9, 5), (100, 100, 100, 255)).save(grey / "b c é.png")
    Image.new("RGB", (40, 30), (100, 100, 100)).convert("CMYK").save(grey / "c.JPEG")
    Image.new("L", (8, 8), 100).convert("P").save(grey / "d.png", transparency=bytes(10))
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save(grey / "deeper/e.png")
    for stray in (".DS_Store", "._a.PNG", "Thumbs.db", "../.DS_Store", "../README.txt"):
        (grey / stray).write_text("not an image")
    write_images(tmp_path / "train", 1, classes=[".ipynb_checkpoints", "__MACOSX"])

    dataset = opened("images", tmp_path)
    pixels, labels = dataset.train.take(np.arange(len(dataset.train)))
    assert (list(labels), list(dataset.held_out.labels)) == ([0, 1, 1, 1, 1, 1], [1])
    np.testing.assert_allclose(pixels[1:], np.full((5, 8, 8, 3), 100), atol=2)


def test_a_folder_with_no_split_holds_out_a_tenth_and_a_gan_needs_no_classes(tmp_path):
    dataset = opened("images", write_images(tmp_path, 20))
    assert (len(dataset.train), len(dataset.held_out)) == (36, 4)
    assert not set(dataset.train.pixels.names) & set(dataset.held_out.pixels.names)
    assert len(opened("images", tmp_path / "cat", Adversarial((8, 8, 3))).train) == 18


def test_folders_that_cannot_be_classified_are_refused(tmp_path):
    with pytest.raises(BadInput, match="holds no images"):
        opened("images", tmp_path)
    write_images(tmp_path / "set/train", 2)
    with pytest.raises(BadInput, match="is in no class"):
        opened("images", tmp_path / "set/train/cat")
    with pytest.raises(BadInput, match="has one class, 'set'"):
        opened("images", tmp_path)
    write_images(tmp_path / "set/test", 1, classes=["bird"])
    with pytest.raises(BadInput, match="the class 'bird', which train/ lacks"):
        opened("images", tmp_path / "set")
