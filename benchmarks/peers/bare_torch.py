"""One process and no library but PyTorch."""

from timed import MODEL, time_steps
from torch_workloads import Workload

workload = Workload(MODEL)


def step() -> None:
    workload.optimizer.zero_grad()
    workload.backward(workload.network)
    workload.clip()
    workload.optimizer.step()


time_steps(step)
