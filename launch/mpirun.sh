#!/bin/bash
# One run through Open MPI's mpirun, with no scheduler. Further arguments go to the benchmark:
#     bash mpirun.sh 4 localhost:4 --model resnet50
#     bash mpirun.sh 8 node1:4,node2:4 --model resnet50
# Other hosts need ssh without a password, and this folder and this Python at the same paths.
#
# --bind-to none leaves the cores to mpibench, which shares them evenly. By default, mpirun would give
# each of two ranks a single core, but each of three a whole socket.
set -euo pipefail
ranks=${1:?give the number of ranks} hosts=${2:?give the hosts, as NAME:SLOTS,...}
shift 2
exec mpirun -n "$ranks" --host "$hosts" --bind-to none -x PATH \
    "$(command -v python)" -m mpibench.train "$@"
