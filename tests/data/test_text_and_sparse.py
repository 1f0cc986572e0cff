import gzip
import os

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from mpibench.data.catalogue import open_dataset
from mpibench.data.formats import text
from mpibench.errors import BadInput
from mpibench.workload import LanguageModelling, MaskedMultiLabel


def tokens(name, place, vocabulary=10, context=3):
    dataset = open_dataset(name, str(place), LanguageModelling(vocabulary, context), 0)
    return dataset.train.windows.tolist(), dataset.held_out.windows.tolist()


@pytest.mark.parametrize(
    "saved",
    ["é b é\né c b\n", " é b é \r\n\r\né\tc  b", "\ufeffé b é\né c b\n\n", "e\u0301 b é\ré\u00a0c b\r"],
    ids=["clean", "windows", "bom", "mac"],
)
@pytest.mark.parametrize("name", ["ptb", "text"])
def test_words_are_numbered_by_frequency_however_the_file_was_saved(tmp_path, name, saved):
    (tmp_path / "ptb.train.txt").write_bytes(saved.encode())
    (tmp_path / "ptb.valid.txt").write_text("b new <unk>\n")
    (tmp_path / "ptb.test.txt").write_text("never read\n" * 9)
    # 0 is unknown, 1 é, 2 b, 3 the end of a line; c does not fit in a vocabulary of four.
    assert tokens(name, tmp_path, vocabulary=4) == ([[1, 2, 1, 3], [3, 1, 0, 2]], [[2, 0, 0, 3]])


def test_a_single_file_holds_out_its_last_tenth(tmp_path):
    (tmp_path / "book.md").write_text("a " * 90 + "b " * 9)
    assert tokens("text", tmp_path / "book.md", context=8) == ([[1] * 9] * 11, [[0] * 9])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "too little text"),
        ("café ".encode("cp1252") * 99, "not UTF-8"),
        ("word ".encode("utf-16-le") * 99, "not UTF-8"),
    ],
    ids=["empty", "cp1252", "utf16"],
)
def test_text_that_cannot_be_used_is_refused(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(BadInput, match=message):
        tokens("text", tmp_path)


def test_text_past_the_limit_is_refused_unread(tmp_path):
    (tmp_path / "a.txt").touch()
    os.truncate(tmp_path / "a.txt", text.LIMIT_BYTES + 1)
    with pytest.raises(BadInput, match="the limit is 1 GiB"):
        tokens("text", tmp_path)


X = np.array([[0, 1.5, 0, 2], [0, 0, 0, 0], [3, 0, 0, 0], [0, 0, 4, 5]])
Y = np.array([[1, 0], [-1, 1], [0, -1], [1, 1]])
HEADER = "%%MatrixMarket matrix coordinate real general\n"


def matrices(folder, x=X, y=Y, form="mtx"):
    for name, matrix in (("x", x), ("y", y)):
        if form == "npz":
            scipy.sparse.save_npz(folder / f"chembl_{name}.npz", scipy.sparse.csc_matrix(matrix))
            continue
        path = folder / f"{name}.mtx"
        scipy.io.mmwrite(path, matrix if form == "dense" else scipy.sparse.coo_array(matrix))
        if form == "windows":
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
        elif form == "gz":
            path.with_name(f"{name.upper()}.mtx.gz").write_bytes(gzip.compress(path.read_bytes()))
            path.unlink()
    np.save(folder / "folding.npy", [1, 2, 0, 1])
    return folder


def sparse(folder):
    return open_dataset("sparse", str(folder), MaskedMultiLabel(4, 2), 0)


@pytest.mark.parametrize("form", ["mtx", "npz", "dense", "windows", "gz"])
def test_sparse_matrices_read_the_same_in_every_form(tmp_path, form):
    dataset = sparse(matrices(tmp_path, form=form))
    offsets, columns, values, labels = dataset.train.take(np.array([2, 1, 0]))
    np.testing.assert_array_equal(
        scipy.sparse.csr_array((values, columns, offsets), (3, 4)).toarray(), X[[3, 1, 0]]
    )
    np.testing.assert_array_equal(labels, Y[[3, 1, 0]])
    assert (dataset.held_out.labels.tolist(), dataset.sizes) == ([[0, -1]], {"features": 4, "targets": 2})


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("y.mtx", "3 2 2\n1 1 1\n2 1 -1\n", "has 4 rows, but y.mtx has 3"),
        ("y.mtx", "4 2 2\n1 1 -1\n2 2 0\n", "the label 0 in row 2, column 2"),
        ("y.mtx", "4 2 2\n1 1 1\n2 1 1\n", "has no -1"),
        ("y.mtx", "4 2 2\n1 1 1\n1 1 -1\n", "some label twice"),
        ("x.mtx", "4 4 3\n1 1 1\n", "x.mtx is truncated or damaged"),
        ("x.mtx", "4 4 1\n9 1 1\n", "x.mtx is truncated or damaged"),
        ("x.mtx", "4 4 1\n1 1 0,5\n", "a comma in '1 1 0,5'"),
        ("x.mtx", "4 4 1\n1 1 nan\n", "must be finite"),
        ("x_old.mtx", "4 4 0\n", "it has x.mtx and x_old.mtx"),
    ],
)
def test_wrong_matrices_are_refused(tmp_path, file, content, message):
    (matrices(tmp_path) / file).write_text(HEADER + content)
    with pytest.raises(BadInput, match=message):
        sparse(tmp_path)
