"""Horovod for PyTorch, with nothing changed from its defaults."""

import horovod.torch as hvd
from timed import MODEL, time_steps
from torch_workloads import Workload

hvd.init()
workload = Workload(MODEL)
optimizer = hvd.DistributedOptimizer(workload.optimizer, workload.network.named_parameters())
hvd.broadcast_parameters(workload.network.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)


def step() -> None:
    optimizer.zero_grad()
    workload.backward(workload.network)
    optimizer.synchronize()
    workload.clip()
    with optimizer.skip_synchronize():
        optimizer.step()


time_steps(step, hvd.barrier)
