#!/usr/bin/env bash
# Trains with one process for each GPU, and queues itself again until the steps are done:
#   sbatch --nodes=1 --ntasks-per-node=8 --gres=gpu:8 --cpus-per-task=6 --mem=180G train.sbatch DIR --out RUN
#SBATCH --job-name=tiktok3k-train
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -uo pipefail

export HF_HUB_OFFLINE=1 SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000)) MASTER_ADDR=127.0.0.1
if ((SLURM_JOB_NUM_NODES > 1)); then MASTER_ADDR=$(hostname); fi

# Status 75 means saved but unfinished. A task reports it through a file and exits with 0, because srun
# kills the other tasks when one fails, and then returns the status of that kill.
export BATCH_NODE=$SLURMD_NODENAME UNFINISHED_FILE=$(mktemp --dry-run --tmpdir tiktok3k-unfinished-XXXXXXXX)
task='trap "" USR1  # until there is something to save
trap : TERM
if ((SLURM_NTASKS > 1)); then export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS; fi
"$@"; status=$?
if ((status == 75)); then
    if [[ $SLURMD_NODENAME == "$BATCH_NODE" ]]; then touch "$UNFINISHED_FILE"; fi
    exit 0
fi
exit "$status"'
srun --kill-on-bad-exit --wait=0 bash -c "$task" task "${TIKTOK3K_PYTHON:-python}" -m training.train "$@" &
trap 'kill -USR1 $!' USR1
while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done

if rm "$UNFINISHED_FILE" 2>/dev/null; then
    scontrol requeue "$SLURM_JOB_ID"
    exit 75
fi
exit "$status"
