#!/usr/bin/env bash
# NOT RUN: never tried on Slurm. Submit it from a shared folder, with stepwell's environment activated:
#   sbatch slurm.sh recipe.yaml [RUN_DIR]
# Submit it again to go on after the time limit. Jobs with different run folders may share a STEPWELL_HOME, and
# `stepwell up` on the login node then shows them all: see docs/services.md.
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --time=04:00:00
set -euo pipefail

export RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(openssl rand -hex 32)
head=$(hostname) # this script runs on the first node
address=$(getent ahostsv4 "$head" | awk '{print $1; exit}'):6379

srun --nodes=1 --ntasks=1 --nodelist="$head" ray start --head --port=6379 --include-dashboard=false --block &
until ray health-check --address="$address" 2>/dev/null; do sleep 2; done
others=$((SLURM_JOB_NUM_NODES - 1))
srun --nodes=$others --ntasks=$others --exclude="$head" ray start --address="$address" --block &

stepwell train "$1" --run-dir "${2:-run}" \
  cluster.address="$address" cluster.num_nodes="$SLURM_JOB_NUM_NODES" cluster.gpus_per_node=8 \
  policy.parallel.data=$((SLURM_JOB_NUM_NODES * 8)) policy.generation.replicas=4 \
  recovery.deadlines.placement=300 checkpointing.checkpoint_must_save_by=00:03:45:00
