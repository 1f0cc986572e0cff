#!/bin/bash
# A weak-scaling study in one job. Arguments go to the benchmark:
#     sbatch scaling.sbatch --model resnet50 --steps 100
# Add your site's --account and --partition. On CPU nodes, drop --gpus-per-node.
#SBATCH --job-name=mpibench
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=1
#SBATCH --exclusive
#SBATCH --time=00:30:00
set -euo pipefail

# Load your modules and activate your environment here.

output=results/job-$SLURM_JOB_ID
per_node=$((SLURM_NTASKS / SLURM_JOB_NUM_NODES))

# Repeats are the outer loop, so that a slow spell of the machine hits every size alike.
for _ in $(seq "${REPEATS:-3}"); do
    for ((ranks = 1; ranks <= SLURM_NTASKS; ranks *= 2)); do
        # srun does not inherit --cpus-per-task from sbatch in Slurm 22.05. Equal --threads keeps one curve.
        srun --ntasks="$ranks" --nodes=$(((ranks + per_node - 1) / per_node)) \
            --cpus-per-task="$SLURM_CPUS_PER_TASK" --mpi=pmix --kill-on-bad-exit \
            python -m mpibench.train --threads "$SLURM_CPUS_PER_TASK" --output "$output" "$@"
    done
done
mpibench report "$output" --html "$output/report.html"
