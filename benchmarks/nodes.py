"""The paced network on 2 to 16 nodes of the test cluster, as shares of what the wire allows."""

import itertools
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.interleaving import heading, interleave, row, spread
from benchmarks.training import GLOO_ON_NODES, PEERS, Track, step_seconds
from mpibench.api import load_runs
from tests.support import cluster
from tests.support.shell import Shell

NODES = (2, 4, 8, 16)
RATES = {"100mbit": 100e6, "50mbit": 50e6}
STEPS = (2, 4)
LAYERS, GRADIENT_BYTES, COMPUTE_SECONDS = 12, 4 * 1_048_320, 0.42
FRAME = 1514 / 1448  # an Ethernet frame, over the data that TCP puts in it
PEER_SCRIPTS = {"stock Horovod": "horovod_torch.py", "stock DDP": "ddp_torch.py"}
_launches = itertools.count()


def limit(nodes: int, rate: str) -> float:
    """The forward pass, the last layer's backward pass, and a ring's bytes on the wire."""
    wire = 2 * (nodes - 1) / nodes * GRADIENT_BYTES * FRAME * 8 / RATES[rate]
    return COMPUTE_SECONDS / 3 * (1 + 2 / LAYERS) + wire


def _peer(track: Track, nodes: int, script: str) -> dict[str, float]:
    output = track.run_peer(script, nodes)
    return {rate: step_seconds(output, rate) for rate in RATES}


def _ours(track: Track, sync: str) -> dict[str, float]:
    name = f"{{rate}}/{next(_launches)}.h5"
    options = f"--model paced --sync {sync} --warmup-steps {STEPS[0]} --steps {STEPS[1]} --output {name}"
    track.shell.run(track.launcher, [sys.executable, PEERS / "mpibench_at_rates.py", options]).ok()
    runs = {rate: load_runs(track.shell.folder / name.format(rate=rate))[0] for rate in RATES}
    return {rate: run.seconds() / run.measured_steps for rate, run in runs.items()}


def on_nodes(folder: Path, rounds: int) -> Iterator[str]:
    if obstacle := cluster.why_not():
        yield f"not measured: {obstacle}"
        return
    exchanges = {f"`{sync}`": sync for sync in ("horovod", "mpi", "ddp")}
    yield heading("Nodes", "Mbit/s", "Limit (ms)", *PEER_SCRIPTS, *exchanges)
    with cluster.Cluster(folder, nodes=max(NODES), cpus=2) as running:
        shell = Shell(folder, running.on_head(folder), running.environment | {"LINK_RATES": ",".join(RATES)})
        for nodes in NODES:
            track = Track(shell, ["srun", f"-N{nodes}", f"-n{nodes}", "-K"], "paced", STEPS, GLOO_ON_NODES)
            peers = {name: partial(_peer, track, nodes, script) for name, script in PEER_SCRIPTS.items()}
            ours = {name: partial(_ours, track, sync) for name, sync in exchanges.items()}
            seconds = interleave(peers | ours, rounds).values()
            for rate, bits in RATES.items():
                least = limit(nodes, rate)
                shares = (spread([100 * least / each[rate] for each in own], ".0f") for own in seconds)
                yield row(str(nodes), f"{bits / 1e6:g}", f"{1000 * least:,.0f}", *shares)
    for rate, bits in RATES.items():
        lost = (statistics.median(each[rate] for each in own) - limit(nodes, rate) for own in seconds)
        yield row(
            f"{nodes}, time above the limit (ms)", f"{bits / 1e6:g}", "", *(f"{1000 * s:.0f}" for s in lost)
        )


PARTS = {"nodes": on_nodes}
