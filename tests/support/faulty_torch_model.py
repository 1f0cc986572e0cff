import faults
import torch

from mpibench.workload import Classification, Workload

faults.strike("import")


class Network(torch.nn.Linear):
    def forward(self, x):
        if self.training:
            faults.strike("step")
        return super().forward(x)


def workload():
    return Workload(Classification((4,), 2), lambda: Network(4, 2))
