"""Planted runs that bring out every study and figure."""

import itertools
import json
from dataclasses import replace

import numpy as np

from mpibench.hardware.topology.listing import parse_listing
from mpibench.results.arrays import Ranks
from mpibench.results.comm import CommRun, Pairs, Sizes
from tests.support.gpus import K80
from tests.support.runs import learned, planted, with_phases, with_ranks

_NODE = json.dumps(parse_listing(K80, "k80").as_json())
_launches = itertools.count()


def comm(link, ranks=2, nodes=1, latency=1e-5, bandwidth=1e9, pairs=None, device="cuda", sync="ddp"):
    sizes = 2 ** np.arange(3, 27)
    seconds = latency + sizes * 2 * (ranks - 1) / ranks / bandwidth
    table = Sizes(sizes, seconds, seconds[:, None], np.ones(len(sizes)), np.ones(len(sizes), bool))
    rows = [
        {"host": f"n{r * nodes // ranks}", "gpu_number": r, "processor": "Test CPU"} for r in range(ranks)
    ]
    return CommRun(
        status="complete",
        sync=sync,
        device=device,
        world_size=ranks,
        started="2026-01-01",
        command=f"comm {next(_launches)}",
        ranks=Ranks.from_rows(rows),
        collectives={} if pairs else {"allreduce": table},
        pairs=pairs,
        settings={"pairwise": "ranks"} if pairs else {},
        exchange={"transport": "nccl"},
        topology={"link": link},
        **{tree: {} for tree in ("tuning", "software", "hardware", "scheduler", "environment", "flags")},
    )


def showcase(largest, name="resnet50"):
    random, runs = np.random.default_rng(0), []
    for ranks, _ in itertools.product([2**n for n in range(largest.bit_length())], range(3)):
        compute = random.normal(0.1 * random.normal(1, 0.01), 0.002, (ranks, 80))
        compute[ranks // 3] *= 1.4 if ranks == largest else 1
        run = planted(ranks, 32, nodes=max(1, ranks // 16), model=name, settings={"bind": "fill"})
        run = replace(run, hardware={"socket_boundaries": [4, 8]})
        exposed = 0.006 * np.log2(ranks)
        runs.append(
            with_phases(run, steps=80, data=0.002, compute=compute, update=0.01, communication=exposed)
        )
    for (link, gpus), _ in itertools.product({"PIX": [0, 1], "SOC": [0, 2]}.items(), range(5)):
        step = random.normal(1.03 if link == "PIX" else 1, 0.005)
        placed = {"link": link, "gpus": gpus, "device": "cuda"}
        run = planted(
            2, step_seconds=step, settings=placed, topology={"link_within_nodes": link, "node": _NODE}
        )
        runs.append(with_ranks(run, gpu_uuid=["a", "b"], gpu_utilisation=0.9, gpu_energy_joules=1400.0))
    for size, rule, seed in itertools.product((10, 40, 160), ("none", "linear"), range(3)):
        progress = np.arange(1, 7) * (10 / size if rule == "none" else 0.9)
        flags = {"non_finite_loss": "the loss became nan"} if (size, rule, seed) == (160, "linear", 0) else {}
        metric = 0.9 - 0.4 / (1 + 3 * progress) + random.normal(0, 0.004, 6)
        runs.append(learned(size, rule, seed, metric, model="lenet", flags=flags))
    for model, (hardware, step) in itertools.product(
        ("vgg16", "gpt"), {"K80": 3, "P100": 1, "T4": 2}.items()
    ):
        status = "failed" if (model, hardware) == ("gpt", "T4") else "complete"
        runs.append(planted(step_seconds=step, model=model, settings={"hardware": hardware}, status=status))
    for device, jobs in [("cuda", 1), *(("cpu", n) for n in (1, 2, 4, 8, 16))]:
        settings = {"jobs": jobs, "device": device, "hardware": device.upper()}
        step = 0.3 if device == "cuda" else 1 + jobs**2 / 80
        runs.append(planted(jobs, step_seconds=step, model="exnet", settings=settings))
    seconds = {(a, b): 0.002 if a ^ b == 1 else 0.003 for a, b in itertools.combinations(range(4), 2)}
    rows = [
        (a, b, "PIX" if a ^ b == 1 else "SYS", 2**24, s, 1e-5, "ok", np.nan) for (a, b), s in seconds.items()
    ]
    comms = [comm("PIX", bandwidth=8e9 * random.normal(1, 0.02)) for _ in range(3)]
    comms += [comm("SYS", latency=2e-5, bandwidth=5.5e9 * random.normal(1, 0.02)) for _ in range(3)]
    return [*runs, *comms, comm("SYS", 4, pairs=Pairs(*map(np.array, zip(*rows, strict=True))))]
