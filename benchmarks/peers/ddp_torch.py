"""DistributedDataParallel on Gloo, with nothing changed from its defaults. It reads torchrun's variables."""

from timed import MODEL, time_steps
from torch import distributed, nn
from torch_workloads import Workload

distributed.init_process_group("gloo")
workload = Workload(MODEL)
network = nn.parallel.DistributedDataParallel(workload.network)


def step() -> None:
    workload.optimizer.zero_grad()
    workload.backward(network)
    workload.clip()
    workload.optimizer.step()


time_steps(step, distributed.barrier)
distributed.destroy_process_group()
