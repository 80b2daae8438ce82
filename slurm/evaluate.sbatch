#!/usr/bin/env bash
# One task of an evaluation. The tasks divide the clips, and the last one to finish writes the scores:
#   sbatch --array=0-7 --gres=gpu:1 --cpus-per-task=4 --mem=16G evaluate.sbatch RUN DIR --step=1000 --task-count=8
#SBATCH --job-name=tiktok3k-evaluate
#SBATCH --ntasks=1
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail

export HF_HUB_OFFLINE=1 TMPDIR="${SLURM_TMPDIR:-${TMPDIR:-/tmp}}"

# Each clip is stored as it is finished, so starting again loses only the one in progress.
trap 'scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"; wait' USR1
"${TIKTOK3K_PYTHON:-python}" -m tiktok3k_app evaluate "$@" --task-index="$SLURM_ARRAY_TASK_ID" &
wait $!
