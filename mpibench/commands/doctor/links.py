"""Checks the link between every two nodes, as `mpibench comm --pairwise` does."""

from mpibench.backends.collectives import HostCollectives
from mpibench.commands.doctor.check import Check
from mpibench.config.comm import CommSettings
from mpibench.rank.comm.pairwise import measure_pairs
from mpibench.rank.comm.program import expectation_settings, least_of
from mpibench.results.acceptance import judge
from mpibench.results.arrays import Ranks
from mpibench.results.comm import CommRun
from mpibench.results.groups import Exchange, StoredSettings
from mpibench.runtime.network import find_connection
from mpibench.runtime.world import World


def check_links(world: World, request: CommSettings) -> list[Check]:
    """Collective. Nothing on one node."""
    ranks = Ranks.from_columns(world.size, {"host": world.comm.allgather(world.host)})
    if len(set(ranks.host)) < 2:
        return []
    with world.share_errors():
        settings = {"pairwise": "nodes"} | expectation_settings(request, ranks, "nodes")
    pairs = measure_pairs(
        HostCollectives(world.comm), world, ranks, "nodes", request, lambda: None, least_of(settings, world)
    )
    link = find_connection(world, None, "mpi", None)
    exchange = Exchange(rated_bits_per_second=link.rated_bits_per_second(link.describe("mpi", world), world))
    result = CommRun(
        status="complete",
        sync="mpi",
        device="cpu",
        world_size=world.size,
        ranks=ranks,
        pairs=pairs,
        settings=StoredSettings.of(settings),
        exchange=exchange,
    )
    found = judge(result)
    if found.problems:
        return [Check("links", "warning", " ".join(found.problems), "mpibench comm --pairwise")]
    return [Check("links", "ok", " ".join(found.remarks))]
