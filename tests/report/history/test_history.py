import dataclasses
import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from mpibench import api
from mpibench.cli import main
from mpibench.results.failure import Failure, write_failure
from mpibench.results.rounds import rounds_among
from tests.commands.test_acceptance import four_nodes
from tests.support.needs import ROOT
from tests.support.runs import planted, save, with_ranks
from tests.support.shell import mpirun
from tests.support.showcase import comm

SMALL_CHECK = 'anew = true\nrepeats = 1\n[run]\ncomm = "devices"\nranks = 2\nthreads = 1'


def day(night):
    return f"2026-03-{night + 1:02}T02:00:00+00:00"


def nights(folder, slow_nights, count=10):
    """Node n2 is slow in those nights, in which the MPI is another, too."""
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for night in range(count):
        is_slow = night in slow_nights
        changes = {
            "started": day(night),
            "software": {"mpi": "5.0" if is_slow else "4.1"},
            "scheduler": {"cluster": "alps"},
        }
        pairs = four_nodes(2 if is_slow else None, random.normal(1e9, 2e7), **changes)
        training = planted(4, step_seconds=random.normal(2 if is_slow else 1, 0.01), nodes=4, **changes)
        save(folder / f"night{night}", pairs, training)
    return folder


def failures(path):
    return {
        case.get("name"): case.find("failure") is not None
        for case in ElementTree.parse(path).iter("testcase")
    }


def test_a_degraded_link_is_named_with_its_night_and_with_what_else_changed(tmp_path, capsys):
    folder = nights(tmp_path / "r", range(5, 10))
    assert main(["history", str(folder), "--strict", "--junit", str(tmp_path / "j.xml")]) == 1
    assert "n2, against the other nodes, has lost 75% since 2026-03-06" in capsys.readouterr().err
    found = api.history(folder).tables["changes"]
    assert [(row["host"], row["since"], row["recovered"]) for row in found] == [
        ("n2", day(5), False),
        (None, day(5), False),
    ]
    assert [row["change"] for row in found] == pytest.approx([-0.75, -0.5], abs=0.02)
    assert "mpi from 4.1 to 5.0" in found[0]["differed"]
    assert list(failures(tmp_path / "j.xml").values()) == [True, True]
    page = (folder / "history.html").read_text()
    assert "<title>mpibench history: alps, 2026-03-01 to 2026-03-10</title>" in page
    assert page.count("<svg") == 2


def test_a_repaired_link_passes_and_the_report_has_only_the_nights_since(tmp_path):
    folder = nights(tmp_path, range(4, 8), 11)
    history, report = api.history(folder), api.report(folder)
    assert history.passed
    assert {(row["recovered"], row["recovered_since"]) for row in history.tables["changes"]} == {
        (True, day(8))
    }
    assert {row["started"] for row in report.tables["pairs"]} == set(map(day, (8, 9, 10)))
    assert report.passed
    assert "changed on 2026-03-09" in report.skipped[0]
    assert len(api.load_runs(folder)) == 11


def test_a_comparison_says_which_nights_it_left_out(tmp_path, capsys):
    old, new = nights(tmp_path / "old", range(4)), nights(tmp_path / "new", ())
    assert "changed on 2026-03-05" in api.compare(old, new).skipped[0]
    main(["compare", str(old), str(new), "--json"])
    assert "changed on 2026-03-05" in json.loads(capsys.readouterr().out)["skipped"][0]["reason"]


def test_only_the_failures_of_each_folders_latest_round_fail_the_history(tmp_path):
    first, second = nights(tmp_path / "first", ()), tmp_path / "second"
    rounds = [first / "round-2026-03-01T000000Z", first / "round-2026-03-02T000000Z"]
    for folder in (*rounds, second):
        folder.mkdir()
    save(second / "round-2026-03-03T000000Z", planted(started=day(3)))
    failure = Failure("ranks=2", {"ranks": 2}, 1, "error", "it exited with 1", "", "a.log")
    for folder, passes in ((first, True), (rounds[0], True), (rounds[1], False)):
        write_failure(folder / "lenet-n2-0123456789-r1.failed.json", failure)
        assert api.history(first, second).passed == passes


def test_an_even_cluster_has_no_change_and_its_nights_are_pooled(tmp_path):
    folder = nights(tmp_path, ())
    assert api.history(folder).tables["changes"] == []
    assert api.report(folder).skipped == []


def test_runs_that_differ_in_a_variable_are_all_reported_whatever_their_dates(tmp_path):
    runs = [
        planted(
            2,
            step_seconds=1 + (n > 4),
            started=day(n),
            environment={"NCCL_ALGO": "Ring" if n > 4 else "Tree"},
        )
        for n in range(10)
    ]
    assert [row["repeats"] for row in api.report(save(tmp_path, *runs)).tables["scaling"]] == [5, 5]


def test_a_bad_latest_night_fails_at_once(tmp_path):
    found = api.history(nights(tmp_path, [9]))
    assert (found.passed, found.tables["changes"], found.tables["outliers"][0]["host"]) == (False, [], "n2")


def test_a_folder_without_dated_results_is_refused(tmp_path, capsys):
    assert main(["history", str(save(tmp_path, planted(started="")))]) == 2
    assert "no dated results" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["report", "compare"])
@pytest.mark.parametrize("is_slow", [False, True])
def test_one_gate_fails_for_a_slow_link(tmp_path, command, is_slow):
    old = save(tmp_path / "old", *(four_nodes() for _ in range(3)))
    new = save(tmp_path / "new", *(four_nodes(2 if is_slow else None) for _ in range(3)))
    paths = [old, new] if command == "compare" else [new]
    assert main([command, *map(str, paths), "--strict", "--junit", str(tmp_path / "j.xml")]) == is_slow
    assert any(failures(tmp_path / "j.xml").values()) == is_slow
    assert (api.compare(old, new) if command == "compare" else api.report(new)).passed != is_slow


def test_a_damaged_result_fails_the_gate_and_a_name_stays_text(tmp_path):
    folder = save(tmp_path / "r", planted(model="<a>\x01&"))
    (folder / "cut.h5").write_bytes(b"\x89HDF")
    assert main(["report", str(folder), "--strict", "--junit", str(tmp_path / "j.xml")]) == 1
    assert failures(tmp_path / "j.xml") == {
        "<a>\ufffd&: 1 rank on 1 node": False,
        "reading the results": True,
    }


def test_a_slow_device_is_named_without_a_training(tmp_path):
    run = dataclasses.replace(comm("", 8, 2), collectives={})
    run = with_ranks(
        run,
        flops_per_second=np.full(8, 7e14),
        memory_bytes_per_second=np.where(np.arange(8) == 5, 1e12, 2e12),
    )
    report = api.report(save(tmp_path, run))
    assert report.tables["summary"][0]["answer"].startswith(
        "No. n1 GPU5 is slow: it has 50% of the memory speed"
    )
    assert not report.passed
    assert len(re.findall('<(p|div|tr) class="failed"', report.html())) == 3


def test_the_steps_are_a_long_table_that_joins_the_launches():
    runs = [planted(2), planted(4, step_seconds=3)]
    steps, launches = api.steps(runs), api.launches(runs)
    assert {len(column) for column in steps.values()} == {6 * 12}
    own = (steps["launch"] == launches[1]["launch"]) & ~steps["warmup"]
    assert (set(steps["step_seconds"][own]), set(steps["rank"][own]), launches[1]["ranks"]) == (
        {3},
        {0, 1, 2, 3},
        4,
    )


def test_a_repeated_sweep_measures_anew_and_is_reported_by_its_latest_round(shell):
    (shell.folder / "check.toml").write_text(SMALL_CHECK)
    for _ in range(2):
        found = json.loads(shell.mpibench("sweep check.toml --output nightly --json --junit j.xml").ok().out)
    first, second = rounds_among((shell.folder / "nightly").iterdir())
    assert len(found["devices"]) == 2
    assert all(str(second) in row["file"] and row["flops_per_second"] > 1e8 for row in found["devices"])
    assert list(failures(shell.folder / "j.xml")) == ["devices: 2 ranks on 1 node"]
    assert "1 earlier round" in api.report(shell.folder / "nightly").skipped[0]
    assert len(api.history(shell.folder / "nightly").tables["series"]) == 4

    (second / ".reported").unlink()  # as if it had been interrupted
    assert "1 finished" in shell.mpibench("sweep check.toml --output nightly").ok().out
    assert rounds_among((shell.folder / "nightly").iterdir()) == [first, second]


def test_devices_take_no_options_of_links(shell):
    assert "measures no link" in shell.run(mpirun(1), "mpibench comm --devices --pairwise").refusal()


@pytest.mark.exhaustive
@pytest.mark.quiet
def test_the_reframe_check_runs_on_slurm_and_fails_for_a_slow_network(slurm):
    pytest.importorskip("reframe")
    reframe = [
        Path(sys.executable).with_name("reframe"),
        "-c",
        ROOT / "examples/reframe/acceptance.py",
        "-r",
    ]
    for expected, code in (("1Mbit", 0), ("900GB/s", 1)):
        (slurm.folder / "site.toml").write_text(f'expected_bandwidth = "{expected}"')
        options = (
            f"sweep_options=--quick --launcher srun --steps 3 --threads 1 --site {slurm.folder}/site.toml"
        )
        done = slurm.run(
            reframe,
            f"--prefix rfm -S nodes=2 -S folder={slurm.folder}/nightly",
            ["-S", options],
            env={"HOME": str(slurm.folder)},
        )
        assert done.code == code, done.out
    assert "of 900 GB/s" in done.out
