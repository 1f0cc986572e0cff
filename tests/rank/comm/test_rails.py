"""Acceptance of nodes with one card for each GPU. The nodes are made-up sysfs trees with planted faults."""

import dataclasses
import itertools
import json
import shutil
import sys
from collections import Counter

import numpy as np
import pytest

from mpibench import api
from mpibench.hardware import rails
from mpibench.hardware.cards import PATHS
from mpibench.rank.comm.rounds import plan_rounds
from mpibench.results.acceptance import judge
from mpibench.results.arrays import Ranks
from mpibench.results.collection import collect
from mpibench.results.comm import Pairs
from mpibench.results.link_logs import read_link_log
from tests.support.needs import need_modules
from tests.support.runs import save
from tests.support.showcase import comm
from tests.support.sysfs import H100_GPUS, H100_RAILS, eight_rails

EIGHT_CARDS = {"transport": "nccl over NET/IB", "rated_bits_per_second": 400e9, "cards_in_use": 8}


@pytest.fixture
def ranks_on(tmp_path, monkeypatch):
    """Returns the ranks of one node for each dictionary, which gives the rates of its unusual cards."""

    def ranks(*unusual, missing=None, environment=None):
        nodes = []
        for number, gigabits in enumerate(unusual):
            sysfs = eight_rails(tmp_path / f"n{number}", **gigabits)
            if missing and number == 0:
                shutil.rmtree(sysfs / "class/infiniband" / missing)
            monkeypatch.setattr(rails, "SYSFS", sysfs)
            nodes.append(rails.read_rails(H100_GPUS, environment or {}))
        rows = []
        for number, node in enumerate(nodes):
            faults = rails.rail_faults(node, nodes)
            for gpu_number, (gpu, rail) in enumerate(node.rails.items()):
                rows.append(
                    {"host": f"n{number}", "gpu_uuid": gpu, "gpu_number": gpu_number, "card": rail.card.name}
                    | {"card_path": PATHS[rail.distance], "card_fault": faults.get(gpu, "")}
                )
        return Ranks.from_rows(rows)

    return ranks


def measured(ranks, slow=()):
    """One GPU reaches 40 GB/s at 16 MiB through a card of 400 Gbit/s (NVIDIA/nccl-tests 232)."""
    rows = [
        (*pair, link, 2**24, 2**24 / (10e9 if set(pair) & set(slow) else 40e9), 1e-5, "ok", np.nan)
        for pair, link in sorted(plan_rounds(ranks, "nodes")[1].items())
    ]
    run = comm("cross-node", len(ranks.host), pairs=Pairs(*map(np.array, zip(*rows, strict=True))))
    return dataclasses.replace(run, ranks=ranks, settings={"pairwise": "nodes"}, exchange=EIGHT_CARDS)


def test_every_rail_of_every_two_nodes_is_measured_in_as_few_rounds_as_one_rail(ranks_on):
    ranks = ranks_on({}, {}, {}, {})
    rounds, _ = plan_rounds(ranks, "nodes")
    met = {(a // 8, b // 8, ranks.card[a], ranks.card[b]) for a, b in itertools.chain(*rounds)}
    assert met == {
        (*nodes, card, card) for nodes in itertools.combinations(range(4), 2) for card in H100_RAILS
    }
    assert (len(rounds), judge(measured(ranks)).problems) == (3, [])


def test_gpus_that_share_a_card_take_turns(ranks_on):
    ranks = ranks_on({}, {"mlx5_9": 0})
    rounds, links = plan_rounds(ranks, "nodes")
    uses = [Counter((rank // 8, ranks.card[rank]) for pair in pairs for rank in pair) for pairs in rounds]
    assert (len(links), [max(each.values()) for each in uses]) == (8, [1, 1])


def test_gpus_that_never_had_a_card_of_their_own_are_neither_measured_nor_blamed(ranks_on):
    uncabled = dict.fromkeys(H100_RAILS[1::2], 0)
    environment = {"NCCL_IB_HCA": "=" + ",".join(f"{card}:1" for card in H100_RAILS[::2])}
    run = measured(ranks_on(uncabled, uncabled, environment=environment))
    assert (run.pairs.first.tolist(), judge(run).problems) == ([0, 2, 4, 6], [])


@pytest.mark.parametrize(
    ("slow", "words"),
    [([21], "n2 GPU5 (mlx5_9) is the likely cause"), (range(16, 24), "n2 is the likely cause")],
)
def test_a_slow_rail_is_named_with_its_card_and_a_slow_node_only_once(ranks_on, tmp_path, slow, words):
    run = measured(ranks_on({}, {}, {}, {}), slow)
    assert [problem.partition(":")[0] for problem in judge(run).problems[:-1]] == [words]
    found = api.report(save(tmp_path / "results", run)).tables
    assert found["summary"][0]["answer"].startswith(f"No. {words}")
    assert found["next_steps"][0]["command"].startswith("mpirun -n 16 --host n0:8,n2:8")


@pytest.mark.parametrize(
    ("nodes", "missing", "problems"),
    [
        (
            [{}, {"mlx5_9": 0}],
            None,
            ["n1 GPU5 has a bad rail: its card mlx5_9 is down, so it sends through mlx5_6"],
        ),
        (
            [{}, {"mlx5_9": 100}],
            None,
            ["n1 GPU5 has a bad rail: its card mlx5_9 runs at 100 Gbit/s instead of 400"],
        ),
        ([{}, {}], "mlx5_3", ["n0 GPU1 has a bad rail: its card at 0002:04:00.0 is missing"]),
        ([{"mlx5_4": 0}] * 2, None, [f"n{n} GPU2 has a bad rail: its card mlx5_4 is down" for n in (0, 1)]),
        ([{}, dict.fromkeys(H100_RAILS, 200)], None, [f"n1 GPU{n} has a bad rail" for n in range(8)]),
    ],
)
def test_a_dead_rail_is_named_though_a_neighbours_card_gives_full_speed(ranks_on, nodes, missing, problems):
    found = judge(measured(ranks_on(*nodes, missing=missing))).problems
    assert [each[: len(words)] for each, words in zip(found, problems, strict=True)] == problems


def whole_nodes(gigabytes_per_second, **settings):
    run = comm("cross-node", ranks=16, nodes=2, latency=0, bandwidth=gigabytes_per_second * 1e9)
    return judge(dataclasses.replace(run, exchange=EIGHT_CARDS, settings=settings))


def test_whole_nodes_are_expected_to_fill_all_their_cards():
    assert "12% of 400 GB/s (the rated speed of 8 network cards)" in whole_nodes(48).problems[0]
    assert whole_nodes(350).remarks[0].endswith("That is normal.")
    assert "raise --max-bytes" in whole_nodes(150).remarks[0]
    told = {"expected_bytes_per_second": 45e9}
    assert whole_nodes(48, **told, expected_from="the site profile").expectations[0]["met"] is False
    assert whole_nodes(48, **told, expected_from="--expect").expectations[0]["met"] is True


def test_healthy_clusters_pass_at_every_size_and_fail_over_tcp(corpus):
    def verdicts(pattern, gigabits, most_cards):
        found = []
        for path in corpus.glob(f"fabrics/{pattern}"):
            (run,) = [each for each in read_link_log(path) if "allreduce" in each.collectives]
            sizes, cards = run.collectives["allreduce"], min(most_cards, run.world_size // run.nodes)
            exchange = {"rated_bits_per_second": gigabits * 1e9, "cards_in_use": cards}
            for end in np.flatnonzero(sizes.bytes >= 2**24) + 1:
                part = type(sizes)(*(column[:end] for column in dataclasses.astuple(sizes)))
                ours = dataclasses.replace(
                    run, settings={}, flags={}, exchange=exchange, collectives={"allreduce": part}
                )
                found.append(judge(ours).expectations[0]["met"])
        return found

    healthy = verdicts("alps/*", 200, 4) + verdicts("h100/*N10*", 400, 8)
    healthy += verdicts("polaris/*all_reduce-libfabric*", 200, 2)
    assert (all(healthy), len(healthy) > 100) == (True, True)
    assert not any(verdicts("polaris/002*all_reduce-tcp*", 200, 2)[1:])


def test_a_launch_measures_each_gpu_and_names_the_card_that_is_down(slurm):
    need_modules("torch")
    for host, gigabits in (("n1", 400), ("n2", 0)):
        eight_rails(slurm.folder / host, ["fff0:00:00.0", "fff0:01:00.0"], mlx5_3=gigabits)
    (slurm.folder / "on_rails.py").write_text(
        "import pathlib, socket, sys\nfrom mpibench.cli import main\nfrom mpibench.hardware import rails\n"
        "rails.SYSFS = pathlib.Path(socket.gethostname()).absolute()\nsys.exit(main())"
    )
    arguments = "on_rails.py comm --pairwise --max-bytes 1K --strict --json"
    done = slurm.run("srun -N2 --ntasks-per-node=2", [sys.executable], arguments, env={"SIMULATED_GPUS": "2"})
    assert "n2 GPU1 has a bad rail: its card mlx5_3 is down" in done.refusal(1)
    found = json.loads(done.out)
    assert [
        (row["first"], row["first_card"], row["second"], row["second_card"]) for row in found["pairs"]
    ] == [
        ("n1 GPU0", "mlx5_0", "n2 GPU0", "mlx5_0"),
        ("n1 GPU1", "mlx5_3", "n2 GPU1", "mlx5_0"),
    ]
    assert [row["name"] for row in found["card_faults"]] == ["n2 GPU1"]
    (run,) = collect([slurm.folder / "results"]).comms
    assert (run.exchange["rated_bits_per_second"], run.exchange["cards_in_use"]) == (400e9, 2)
