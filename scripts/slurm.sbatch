#!/usr/bin/env bash
# Runs a recipe under Slurm, one task a GPU, and requeues the job until the run is finished:
#     sbatch [--nodes N] [--time T] scripts/slurm.sbatch scripts/run_gpt2_774M.sh [FLAG...]
# The output folder must be on a file system that the nodes share. sbatch's own options replace these.
#SBATCH --job-name=train_gpt2
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR2@600
#SBATCH --requeue
#SBATCH --open-mode=append
if [[ ! -f ${1-} || -z ${SLURM_JOB_ID-} || -z ${SLURM_NTASKS-} ]]; then
    echo "usage: sbatch [OPTION...] scripts/slurm.sbatch RECIPE [FLAG...]" >&2
    exit 2
fi
recipe_file=$1
shift

# Slurm runs a copy of this file from its spool folder, so the shared code is found through the recipe.
# shellcheck source-path=SCRIPTDIR source=run_gpt2_124M.sh
source "$recipe_file"

# srun answers SIGTERM by killing its tasks, so scancel takes the signal to them. When this script gets SIGTERM, the job
# is being cancelled or pre-empted, and they have theirs from Slurm already.
stop_child() {
    [[ $stop_signal == TERM ]] || scancel --signal=TERM "$SLURM_JOB_ID"
}

requeue() {
    say "requeueing job $SLURM_JOB_ID"
    scontrol requeue "$SLURM_JOB_ID"
    exit
}

prepare "$SLURM_NTASKS" "$@"
first_step=$best_step cancelled=''
trap 'request_stop USR2' USR2
trap 'cancelled=1; request_stop TERM' TERM

while :; do
    # The first rank to exit must not end the others' saves. The trainer's --timeout ends a job with a dead rank.
    attempt srun --kill-on-bad-exit=0 --cpu-bind=none "$TRAINER" "${arguments[@]}"
    if finished; then exit 0; fi
    # Slurm requeues a job that it pre-empts, and a cancelled one must stay cancelled.
    if [[ -n $cancelled ]]; then exit 143; fi
    if [[ $stop_signal == USR2 ]]; then
        if (($(newest_step) > first_step)); then requeue; fi
        say "not requeueing: the job's time is up, and there is no new checkpoint in '$output'"
        exit 1
    fi
    if [[ -n $stop_signal ]]; then exit "$(stop_status)"; fi
    # --max-minutes has passed, or a pre-emption's grace time has begun with a signal to the tasks alone.
    if ((status == 0)) || ended_by_signal; then requeue; fi
    pause_or_give_up
done
