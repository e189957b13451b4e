#!/usr/bin/env bash
# Trains until the run is complete, through preemption, time limits, lost nodes and the death of Ray.
# Submit it from a shared folder, with stepwell's environment activated:
#   sbatch slurm.sh recipe.yaml [RUN_DIR [key=value ...]]
# Tried on Slurm 22.05 with two CPU nodes on one machine. NOT TRIED with GPUs, on separate hosts or on NFS.
# docs/scaling.md says what it does in each case.
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --time=04:00:00
#SBATCH --requeue --open-mode=append
set -u

recipe=$1 run=${2:-run} nodes=$SLURM_JOB_NUM_NODES gpus=8
settings=(
  cluster.num_nodes="$nodes" cluster.gpus_per_node="$gpus" policy.parallel.data=$((nodes * gpus))
  policy.generation.replicas=4 recovery.deadlines.placement=300 "${@:3}"
)
max_failures=3 # in a row, with no step finished between them
failures_file=slurm-$SLURM_JOB_ID.failures # outlives a requeue
export RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token RAY_AUTH_TOKEN

# Preemption, the time limit and scancel all send SIGTERM, so only the job's record tells them apart.
terminated=
trap 'terminated=yes; trap "" TERM' TERM
trap wait EXIT # Slurm kills what the script leaves behind, and the driver has yet to record how it ended

say() { echo "slurm.sh: $*" >&2; }
finish() { say "$2"; rm -f "$failures_file"; exit "$1"; }
requeue() { say "$1 Requeueing."; scontrol requeue "$SLURM_JOB_ID"; exit; }

read_job() {
  local fields
  until fields=$(SLURM_TIME_FORMAT=%s squeue --noheader --states=all --jobs="$SLURM_JOB_ID" \
    --Format='State:|,Reason:|,PreemptTime:|,EndTime:|'); do sleep 5; done
  IFS='|' read -r job_state job_reason preempted_at ends_at _ <<<"$fields"
}

read_run() {
  local fields
  fields=$(
    trap '' TERM
    stepwell status "$run" --json | python -c 'import json; run = json.loads(input()); print(run["state"], run["step"])'
  ) || fields="new 0"
  read -r run_state step <<<"$fields"
} 2>/dev/null

all_running() {
  local pid
  for pid in "${pids[@]}"; do kill -0 "$pid" 2>/dev/null || return; done
  [[ ! $terminated ]]
}

ray_answers() { timeout 20 ray health-check --address="$address" &>/dev/null; }

# A new port and token each time keep out whatever is left of an earlier cluster.
start_ray() {
  local port deadline=$((SECONDS + 300)) srun=(srun --overlap --kill-on-bad-exit=1)
  port=$(python -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
  RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
  address=$(hostname):$port
  "${srun[@]}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" \
    ray start --head --port="$port" --include-dashboard=false --block &
  pids+=($!)
  until sleep 2 && all_running && ray_answers; do all_running && ((SECONDS < deadline)) || return; done
  if ((nodes > 1)); then
    "${srun[@]}" --nodes=$((nodes - 1)) --ntasks=$((nodes - 1)) --exclude="$SLURMD_NODENAME" \
      ray start --address="$address" --block &
    pids+=($!)
  fi
}

# Sets `outcome` to stepwell's exit status, unless Ray or the job ends first.
train() {
  local driver limit=()
  read_job
  if [[ $ends_at =~ ^[0-9]+$ ]]; then # leaves a sixteenth of the time for the last checkpoints
    limit=(checkpointing.checkpoint_must_save_by=00:00:00:$(((ends_at - $(date +%s)) * 15 / 16)))
  fi
  stepwell train "$recipe" --run-dir "$run" cluster.address="$address" "${limit[@]}" "${settings[@]}" &
  driver=$!
  pids+=("$driver")
  while all_running; do sleep 1; done
  kill -0 "$driver" 2>/dev/null && return
  wait "$driver"
  outcome=$?
  if ((outcome == 2)) && ! ray_answers; then outcome=lost; fi # a cluster that can't be joined counts as bad input
}

count_failure() {
  local last_step=-1
  [[ -s $failures_file ]] && read -r last_step failures <"$failures_file"
  failures=$((step > last_step ? 1 : failures + 1))
  echo "$step $failures" >"$failures_file"
  ((failures < max_failures)) || finish 1 "Giving up after $failures failures with no progress beyond step $step."
}

# A file server frees the locks of a dead host only after a while.
if ((${SLURM_RESTART_COUNT:-0})); then
  for _ in {1..60}; do
    read_run
    [[ $run_state == running && ! $terminated ]] || break
    say "Waiting for the lock on $run."
    sleep 10
  done
fi

while true; do
  pids=() outcome=lost failures=0
  start_ray && train
  kill "${pids[@]}" 2>/dev/null
  [[ $terminated ]] || wait # after SIGTERM, the requeue can't wait: SIGKILL is near
  read_run
  [[ $outcome == 0 && $run_state == completed ]] && finish 0 "The run is complete."

  read_job
  [[ $preempted_at =~ ^[0-9]+$ ]] && requeue "Preempted after step $step."
  [[ $job_reason == TimeLimit ]] && count_failure && requeue "Killed at the time limit, after step $step."
  # scontrol would requeue even a cancelled job.
  [[ $job_state == RUNNING ]] || { say "Slurm has cancelled or requeued the job."; exit 1; }
  [[ $terminated ]] && requeue "Got SIGTERM after step $step, as from a node that shuts down."
  case $outcome in
    0) requeue "Saved step $step before the time limit." ;;
    2) finish 2 "Stopping on bad input." ;;
    130 | 143) finish "$outcome" "The run was asked to stop." ;;
  esac
  count_failure
  # Slurm takes minutes to notice a dead node, and starts a requeued job only once it has.
  [[ $outcome == lost ]] && ((failures > 1)) && requeue "Ray failed again after step $step."
  say "Starting Ray and the run again after step $step."
done
