#!/usr/bin/env bash
# Measures videos that are downloaded already, with Ray across the allocation:
#   sbatch --nodes=2 --cpus-per-task=32 ingest.sbatch manifest.csv --dataset DIR
#SBATCH --job-name=tiktok3k-ingest
#SBATCH --ntasks-per-node=1
#SBATCH --time=4:00:00
#SBATCH --mem-per-cpu=2500M
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail

scripts_directory=$("${TIKTOK3K_PYTHON:-python}" -c 'from tiktok3k.cluster import slurm; print(slurm.SCRIPTS_DIRECTORY)')
exec bash "$scripts_directory/stage.sbatch" curation.ingest --offline "$@"
