#!/usr/bin/env bash
# Runs edm_jax under Slurm. Activate its environment first, then:
#
#   sbatch --nodes=2 --gres=gpu:8 launch/slurm.sh --config=cifar --workdir=/shared/cifar
#
# Each node runs one task, which uses all its GPUs. With --ntasks-per-node, the tasks divide them equally.
# Five minutes before the time limit the run saves, and the job queues itself again to resume.
# In a job array, each element takes its own part of a sweep.
#
#SBATCH --job-name=edm_jax
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
  # One element's own number is the whole array's, which would queue all of them again.
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  set -- "$@" "--config.sweep.jobs=$SLURM_ARRAY_TASK_COUNT" "--config.sweep.job=$((SLURM_ARRAY_TASK_ID - ${SLURM_ARRAY_TASK_MIN:-0}))"
fi

# scancel signals this script as well as the tasks, and so ends it before it can requeue.
srun --kill-on-bad-exit=1 python -m edm_jax.main "$@"
status=$?
if ((status == 143)); then
  scontrol requeue "$job"
fi
exit "$status"
