#!/usr/bin/env bash
# Packs the annotated clips of a dataset into shards:
#   sbatch --mem=6G pack.sbatch DIR
# DIR is the dataset, or the job directory that `annotate --slurm` wrote.
#SBATCH --job-name=tiktok3k-pack
#SBATCH --ntasks=1
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail

trap 'scontrol requeue "$SLURM_JOB_ID"; wait' USR1
"${TIKTOK3K_PYTHON:-python}" -m annotate.jobs.task pack "$1" &
wait $!
