"""A plain Horovod script. The lines marked with a plus record it for `mpibench report`."""

import horovod.torch as hvd
import torch
from mpi4py import MPI

from mpibench.recorder import Recorder  # +

hvd.init(MPI.COMM_WORLD)
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10))
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model.named_parameters())

recorder = Recorder("my-net", batch_size=64, sync="horovod")  # +
for _ in range(200):
    inputs = torch.randn(64, 256)
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(inputs), inputs[:, :10].argmax(1))
    loss.backward()
    optimizer.step()
    recorder.step(loss)  # +
recorder.save(model.parameters())  # +
