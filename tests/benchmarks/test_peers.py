"""A ratio means nothing unless the peers do the same work."""

import numpy as np
import pytest

from mpibench.workload.model_file import load_model_file
from tests.support.needs import need_modules


@pytest.mark.parametrize("model", ["fcn5", "alexnet-r", "resnet56", "lstm"])
def test_a_peer_has_our_parameters_convolutions_batch_and_optimizer(model):
    need_modules("torch")
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from benchmarks.peers.torch_workloads import Workload
    from mpibench.backends.torch.network import build

    peer, workload = Workload(model), load_model_file(model).workload({})
    ours = build(workload.networks()[0], 0, 0)
    assert [p.numel() for p in peer.network.parameters()] == [p.numel() for p in ours.parameters()]
    flops = []
    for network in (peer.network, ours):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            network(peer.inputs[:2])
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1]
    recipe, group = workload.recipe, peer.optimizer.param_groups[0]
    np.testing.assert_equal(
        (len(peer.inputs), group["momentum"], group["weight_decay"], peer.clip_norm or 0),
        (recipe.batch_size, recipe.momentum, recipe.weight_decay, recipe.clip_norm),
    )
