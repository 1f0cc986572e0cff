#!/bin/bash
# A small weak-scaling study on this machine's CPUs: what `make demo` runs.
set -euo pipefail
output=results/demo-$(date +%Y%m%d-%H%M%S)
cores=$(python -c 'import os; from mpibench.rank.cores import read_cores as r; print(len(set(r(os.sched_getaffinity(0)).values())))')
sizes=(1 2)
[ "$cores" -lt 4 ] || sizes+=(4)

# Lets Open MPI run in a container: as root, and on a single core.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
[ "$cores" -ge 2 ] || export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe

for repeat in 1 2 3; do
    for ranks in "${sizes[@]}"; do
        printf 'launch %s of 3 on %s rank(s): ' "$repeat" "$ranks"
        mpiexec -n "$ranks" python -m mpibench.train --device cpu --threads 1 \
            --steps 15 --warmup-steps 2 --output "$output" | sed -n 's/^throughput *//p'
    done
done
echo
mpibench report "$output" --html "$output/report.html"
