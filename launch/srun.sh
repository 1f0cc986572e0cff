#!/bin/bash
# One run through srun, from a login node. Arguments go to the benchmark:
#     bash srun.sh --model resnet50 --steps 100
# Add your site's --account and --partition. On CPU nodes, drop --gpus-per-node.
#
# --mpi=pmix suits Open MPI, --mpi=pmi2 MPICH and Intel MPI; `srun --mpi=list` shows what the site has.
# --kill-on-bad-exit also ends the other ranks if one fails before Python has started.
# --gpus-per-node shows each rank all GPUs of its node; hiding them (--gpus-per-task) can break NCCL's peer access.
exec srun --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=1 \
    --mpi=pmix --kill-on-bad-exit \
    python -m mpibench.train "$@"
