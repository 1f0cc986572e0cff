import dataclasses
import errno
import os

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpibench import api
from mpibench.errors import BadInput, MpibenchError
from mpibench.results.collection import collect
from mpibench.results.destination import check_destination
from mpibench.results.hdf5 import encode, read_run
from tests.support.runs import planted, save

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"))
VALUES = st.one_of(TEXT, st.booleans(), st.integers(-(2**31), 2**31), st.floats(allow_nan=False))
NAMES = st.from_regex(r"[A-Za-z_][A-Za-z0-9_ ]{0,8}", fullmatch=True)


@given(ranks=st.integers(1, 5), model=TEXT, size=st.dictionaries(NAMES, VALUES))
def test_a_run_reads_back_as_it_was_written(tmp_path_factory, ranks, model, size):
    run = planted(
        ranks, model=model, settings={"size": size, "gpus": [0, 2]}, samples=np.ones((2, 3, 3, 1), np.uint8)
    )
    path = tmp_path_factory.getbasetemp() / "round-trip.h5"
    path.write_bytes(encode(run))
    np.testing.assert_equal(dataclasses.asdict(read_run(path)), dataclasses.asdict(run) | {"path": path})


def test_every_dataset_has_units_and_strings_are_utf8(tmp_path):
    (path,) = save(tmp_path, planted(2)).iterdir()
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        datasets = [file[name] for name in names if isinstance(file[name], h5py.Dataset)]
        assert len(datasets) > 20
        assert all(dataset.attrs["units"] for dataset in datasets)
        assert h5py.check_string_dtype(file["ranks/host"].dtype) == ("utf-8", None)
        assert file["epochs/metric"].attrs["name"] == "accuracy"


def test_a_runs_time_is_its_slowest_ranks_without_the_warm_up():
    run = planted(ranks=2, batch_size=30)
    run.steps.seconds[1, 2:] = 1.5
    assert (run.seconds(), run.samples_per_second()) == (15, 10 * 60 / 15)
    assert run.samples_per_second("process") == 12 * 60 / 217


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_name_taken_during_the_run_loses_neither_result(tmp_path, monkeypatch, hard_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "not supported")

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    first, second = (check_destination(str(tmp_path / "new/run.h5")) for _ in range(2))
    first.save(b"first", "label")
    second.save(b"second", "label")
    assert {p.name: p.read_bytes() for p in (tmp_path / "new").iterdir()} == {
        "run.h5": b"first",
        "run-2.h5": b"second",
    }


def test_runs_in_one_folder_pick_free_names_inside_it(tmp_path):
    paths = {check_destination(str(tmp_path)).save(b"", "../my net") for _ in range(3)}
    assert paths == set(tmp_path.glob("[!.]*.h5"))
    assert len(paths) == 3


def test_a_full_disk_leaves_no_partial_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    destination = check_destination(str(tmp_path))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(MpibenchError, match="No space left"):
        destination.save(b"result", "label")
    assert not list(tmp_path.iterdir())


def test_in_a_folder_bad_files_are_named_and_skipped_and_copies_count_once(tmp_path):
    (good,) = save(tmp_path, planted()).iterdir()
    for name in ("copy.h5", "newer.h5"):
        (tmp_path / name).write_bytes(good.read_bytes())
    (tmp_path / "cut.h5").write_bytes(good.read_bytes()[:3000])
    with h5py.File(tmp_path / "foreign.h5", "w"), h5py.File(tmp_path / "newer.h5", "r+") as newer:
        newer.attrs["format_version"] = 2

    found = collect([tmp_path, good])
    assert len(found.runs) == 1
    for reason, words in zip(
        found.skipped, ["cut.h5 is damaged", "not an mpibench result", "Upgrade"], strict=True
    ):
        assert words in reason
    with pytest.raises(BadInput, match="is damaged"):
        collect([tmp_path / "cut.h5"])


def test_a_file_with_only_the_fixed_names_from_another_program_is_read(tmp_path):
    for ranks in (1, 2):
        with h5py.File(tmp_path / f"{ranks}.h5", "w") as file:
            file.attrs.update(format=np.bytes_("mpibench"), format_version=1, status="complete", model="own")
            file.attrs.update(framework="jax", sync="own", world_size=ranks, global_batch_size=8 * ranks)
            file["steps/seconds"], file["steps/warmup"] = np.ones((ranks, 4)), [1, 0, 0, 0]
            file["ranks/host"] = ["a"] * ranks
    found = api.report(tmp_path)
    assert [row["samples_per_second"] for row in found.tables["scaling"]] == [8, 16]
    assert "<svg" in found.html()


def test_a_large_array_is_mapped_and_reads_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr("mpibench.results.h5_reading._MAPPED_BYTES", 64)
    (path,) = save(tmp_path, run := planted(3)).iterdir()
    np.testing.assert_equal(dataclasses.asdict(read_run(path).steps), dataclasses.asdict(run.steps))
