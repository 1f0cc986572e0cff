"""MPI_Allreduce after the backward pass, with no overlap: on the GPU if MPI can, else through the host."""

import torch

from mpibench.backends.cuda_aware import mpi_is_cuda_aware
from mpibench.backends.mpi_sum import sum_in_place
from mpibench.backends.torch.exchanges import Exchange


class MpiExchange(Exchange):
    library = "mpi"
    sums = True

    def attach(self) -> None:
        self._piece_bytes = self.setup.tuning.piece_bytes(self.setup.world.size)
        # MPI has no 16-bit float, and our own sum of them runs on the host.
        self._direct = (
            bool(self.setup.gpu) and self.setup.settings.compression == "none" and mpi_is_cuda_aware()
        )
        self.staged = bool(self.setup.gpu) and not self._direct
        for parameter in self.loss.parameters():
            on_host = parameter.detach().cpu().contiguous()
            self.setup.world.comm.Bcast(on_host.view(-1).view(torch.uint8).numpy())
            parameter.detach().copy_(on_host)

    def wait(self) -> None:
        if self.setup.world.size == 1:
            return
        for parameter in self.parameters:
            if parameter.grad is None:  # unused on this rank, but perhaps not on another
                parameter.grad = torch.zeros_like(parameter)
        wire = torch.float16 if self.setup.settings.compression == "fp16" else None
        for gradient in (parameter.grad for parameter in self.parameters if parameter.grad is not None):
            sent = gradient.to(dtype=wire).contiguous()  # no copy, unless one is needed
            if self._direct:
                torch.cuda.current_stream().synchronize()  # MPI knows nothing of streams
                sum_in_place(self.setup.world.comm, sent.view(-1), self._piece_bytes)
            else:
                sent = sent.cpu()
                sum_in_place(self.setup.world.comm, sent.view(-1).numpy(), self._piece_bytes)
            if sent.data_ptr() != gradient.data_ptr():
                gradient.copy_(sent)


EXCHANGE = MpiExchange
