#!/usr/bin/env bash
# Runs `python -m ARGUMENTS...` with Ray across the allocation, and requeues itself at its time limit:
#   sbatch --nodes=2 --cpus-per-task=32 --mem-per-cpu=2500M stage.sbatch tiktok3k_app features DIR dinov2
#SBATCH --job-name=tiktok3k-stage
#SBATCH --ntasks-per-node=1
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail

export HF_HUB_OFFLINE=1 TMPDIR="${SLURM_TMPDIR:-${TMPDIR:-/tmp}}" SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"
python="${TIKTOK3K_PYTHON:-python}"

trap 'scontrol requeue "$SLURM_JOB_ID"; wait' USR1
if ((SLURM_JOB_NUM_NODES == 1)); then
    "$python" -m "$@" &
else
    rendezvous_directory=$(mktemp -d .tiktok3k-ray-XXXXXX)
    trap 'rm -r "$rendezvous_directory"' EXIT
    srun --no-kill --wait=0 bash -c 'exec "$0" -m tiktok3k.cluster.node --rank="$SLURM_PROCID" "$@"' "$python" \
        --rendezvous-directory="$rendezvous_directory" --node-count="$SLURM_JOB_NUM_NODES" -- "$python" -m "$@" &
fi
wait $!
