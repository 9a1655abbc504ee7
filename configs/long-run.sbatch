#!/bin/bash
#SBATCH --job-name=long-run
#SBATCH --nodes=3
#SBATCH --gres=gpu:8
#SBATCH --time=04:00:00

# Send SIGTERM to rsrun five minutes before the time limit, so that the ranks can save.
#SBATCH --signal=B:TERM@300
# Allow the job back into the queue, and keep the output of its earlier runs.
#SBATCH --requeue
#SBATCH --open-mode=append
# Keep the allocation when one of its nodes fails.
#SBATCH --no-kill

# A requeued job keeps its id, so each run finds the last one's checkpoint.
run=runs/$SLURM_JOB_ID
mkdir -p "$run"

# Without exec, Slurm's signal would go to this shell and not to rsrun.
exec rsrun \
  --nnodes 2:3 \
  --max-restarts 3 \
  --hang-timeout 900 \
  --requeue \
  --log-dir "$run/logs" \
  examples/checkpoint.py "$run/checkpoint.pt" "$@"
