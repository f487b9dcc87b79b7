# shellcheck shell=bash
# What the recipes and the launchers share. A recipe sets name, shards and flags, and then calls `recipe "$@"`.
set -u

: "${TRAINER:=./train_gpt2cu}"
: "${GPUS:=8}"            # on each node
: "${DATA_DIR:=dev/data}" # as `gpt2tool prepare` lays it out
: "${OUT_DIR:=}"          # log_NAME if empty
: "${TRIES:=3}"           # failures in a row without a new checkpoint
: "${PAUSE:=10}"          # seconds before a restart

name='' shards='' flags=()
child='' stop_signal='' status=0

say() { echo "${0##*/}: $*" >&2; }

refuse() {
    say "error: $*"
    exit 2
}

is_count() { [[ $1 =~ ^[1-9][0-9]*$ ]]; }

# last_value SHORT LONG ARGUMENT...: the value that the trainer will take for that flag.
last_value() {
    local short=$1 long=$2 value=''
    shift 2
    while (($#)); do
        case $1 in
            "$short" | "$long") value=${2-} ;;
            "$long"=*) value=${1#*=} ;;
        esac
        shift
    done
    echo "$value"
}

# fit_batch RANKS ARGUMENT...: a recipe's -b is for 8 GPUs. On more, this lowers -b so that a step keeps its tokens.
fit_batch() {
    local ranks=$1 batch length total
    shift
    batch=$(last_value -b --batch "${flags[@]}")
    length=$(last_value -t --seq-len "${flags[@]}" "$@")
    total=$(last_value -d --total-batch "${flags[@]}" "$@")
    is_count "$batch" && is_count "$length" && is_count "$total" || return 0
    ((total % (batch * length * ranks))) || return 0
    while ((--batch)); do
        if ((total % (batch * length * ranks) == 0)); then
            flags+=(-b "$batch")
            return
        fi
    done
}

# The step of the newest finished checkpoint, or -1.
newest_step() {
    local file step=-1
    for file in "$output"/DONE_????????; do
        if [[ -e $file ]]; then step=$((10#${file##*_})); fi
    done
    echo "$step"
}

# prepare RANKS ARGUMENT...: fills `arguments` for the trainer, and takes over the signals.
prepare() {
    local ranks=$1 hellaswag=$DATA_DIR/hellaswag/hellaswag_val.bin signal
    shift
    is_count "$ranks" || refuse "the GPU count must be a whole number above 0, not '$ranks'"
    is_count "$TRIES" || refuse "TRIES must be a whole number above 0"
    [[ $PAUSE =~ ^[0-9]+$ ]] || refuse "PAUSE must be a whole number of seconds"
    fit_batch "$ranks" "$@"
    if [[ -e $hellaswag ]]; then flags+=(--hellaswag-data "$hellaswag"); fi
    # A recipe's -q is for its own schedule, and the constant one refuses it.
    if [[ $(last_value -k --schedule "$@") == constant ]]; then flags+=(-q 1); fi
    # --max-minutes 0 clears a limit that the checkpoint recorded, whose exit status 0 would look like the run's end.
    arguments=(-i "$DATA_DIR/${shards}_train_*.bin" -j "$DATA_DIR/${shards}_val_*.bin" -o "${OUT_DIR:-log_$name}"
        -y 1 --max-minutes 0 -v 250 -h 1 -z 1 -c 0.1 -u 700 "${flags[@]}" "$@")
    [[ $(last_value -y --resume "${arguments[@]}") == 1 ]] ||
        refuse "a restart needs -y 1; for a new run, set OUT_DIR to another folder"
    output=$(last_value -o --output "${arguments[@]}")
    best_step=$(newest_step) failures=0

    for signal in HUP INT TERM; do
        # shellcheck disable=SC2064 # the name is meant to expand now
        trap "request_stop $signal" "$signal"
    done
    trap 'signal_child USR1' USR1
    trap : PIPE # Ctrl-C also ends a `tee` that reads our output, and that must not end this script
}

signal_child() { [[ -z $child ]] || kill -s "$1" "$child" 2>/dev/null; }

# The launchers replace this, since neither mpirun nor srun lets the ranks save when it is told to stop.
stop_child() {
    say "waiting for the trainer to save; \`kill $child\` ends it at once"
    signal_child "$stop_signal"
}

# Called ten times a second while the child runs. A launcher may replace it.
on_tick() { :; }

# Only the first request is passed on: a second would end the trainer before its save.
request_stop() {
    [[ -z $stop_signal ]] || return 0
    stop_signal=$1
    if [[ -n $child ]]; then stop_child; fi
}

stop_status() { echo $((128 + $(kill -l "$stop_signal"))); }

# Runs a command to its end, whatever signals come, and sets `status`.
attempt() {
    local early_signal
    step_before=$(newest_step)
    if [[ -n $stop_signal ]]; then
        status=$(stop_status)
        return
    fi
    # In a process group of its own, it does not get Ctrl-C both from the terminal and from us.
    set -m
    "$@" </dev/null &
    early_signal=$stop_signal child=$!
    set +m
    if [[ -n $early_signal ]]; then stop_child; fi
    # Not `wait`: if a signal interrupts that just as the child ends, bash loses the child's status.
    while kill -0 "$child" 2>/dev/null; do
        sleep 0.1
        on_tick
    done
    wait "$child"
    status=$? child=''
}

# The trainer also exits with 0 at --max-minutes. With that flag, the run is over only when a launch saves nothing new.
finished() {
    ((status == 0)) || return 1
    [[ $(last_value --max-minutes --max-minutes "${arguments[@]}") == 0 || $(newest_step) == "$step_before" ]]
}

ended_by_signal() { [[ $status =~ ^(129|130|141|143)$ ]]; }

# Exits unless another attempt may help, and otherwise pauses before it.
pause_or_give_up() {
    local step tick
    if [[ $status =~ ^(2|126|127)$ || " ${arguments[*]} " == *" --dry-run "* ]]; then exit "$status"; fi
    # A run that diverges loses checkpoints and makes them again, so only a new highest step is progress.
    step=$(newest_step)
    if ((step > best_step)); then
        best_step=$step failures=0
    elif ((++failures >= TRIES)); then
        say "giving up after $failures tries without a new checkpoint in '$output'"
        exit $((status ? status : 1))
    fi
    say "the trainer ended with status $status; starting it again in $PAUSE s"
    for ((tick = 0; tick < 5 * 10#$PAUSE; tick++)); do
        [[ -n $stop_signal ]] || sleep 0.2
    done
}

# Trains on this node, unless a launcher is sourcing the recipe for its flags.
recipe() {
    [[ ${BASH_SOURCE[1]} == "$0" ]] || return 0
    set -- --gpus "$GPUS" "$@"
    prepare "$(last_value --gpus --gpus "$@")" "$@"
    while :; do
        attempt "$TRAINER" "${arguments[@]}"
        # The trainer's own status tells whether its save succeeded.
        if ((status == 0)) || ended_by_signal || [[ -n $stop_signal ]]; then exit "$status"; fi
        pause_or_give_up
    done
}
