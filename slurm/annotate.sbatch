#!/usr/bin/env bash
# One task of the job array that `tiktok3k annotate DIR --slurm` prepared. To rerun some manually:
#   sbatch --array=3,7 --gres=gpu:1 --cpus-per-task=8 --mem=20G annotate.sbatch DIR/jobs/annotate-...
#SBATCH --job-name=tiktok3k-annotate
#SBATCH --ntasks=1
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail

export HF_HUB_OFFLINE=1 TMPDIR="${SLURM_TMPDIR:-${TMPDIR:-/tmp}}"

# Each clip is stored as it is finished, so starting again loses only those in progress.
trap 'scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"; wait' USR1
"${TIKTOK3K_PYTHON:-python}" -m annotate.jobs.task run "$1" "$SLURM_ARRAY_TASK_ID" &
wait $!
