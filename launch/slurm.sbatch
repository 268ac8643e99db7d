#!/usr/bin/env bash
# Runs a gatework command as a Slurm job, which goes on after a preemption or its time limit.
#
#   sbatch launch/slurm.sbatch check --workdir=/shared/check
#   sbatch --nodes=4 launch/slurm.sbatch train --config=vmoe/cifar10 --workdir=/shared/run1
#
# Submit it from an environment that has `gatework`. Flags of sbatch override those below. JAX wants
# one task for each GPU, and each task to see all GPUs of its node: do not use --gpus-per-task.
#SBATCH --job-name=gatework
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=12
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -u
verb=${1:?Give a command, such as: train --config=NAME --workdir=DIR}
shift

# srun's status cannot tell a time limit from a mistake, since it is the highest of all tasks and
# Slurm kills those that outlive a failed one. So only the time limit's own signal requeues.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# On a preemption or scancel, Slurm signals the tasks itself. This script stays while they save.
trap : TERM

# Some versions of srun do not inherit --cpus-per-task. With --kill-on-bad-exit, the first task to
# stop would end the others at once; --wait gives them time.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=120 \
  gatework "$verb" --distributed "$@" &
step=$!
while kill -0 "$step" 2> /dev/null; do
  wait "$step" # A signal ends the wait early.
done
wait "$step"
status=$?

if $out_of_time && ((status != 0)); then
  if ((${SLURM_RESTART_COUNT:-0} < ${MAX_RESTARTS:=100})); then
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "This job has restarted $MAX_RESTARTS times. To go on, submit it again." >&2
  fi
fi
exit "$status"
