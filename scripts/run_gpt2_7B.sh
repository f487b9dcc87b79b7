#!/usr/bin/env bash
# d72 (7.3B) on 99B tokens of FineWeb-Edu, for 8 GPUs of 80 GB. The step size and the rate are GPT-3 6.7B's.
# The trainer chooses -b and -r. A checkpoint takes about 100 GB, and the disk must hold three.
# Data: gpt2tool prepare fineweb-edu --sample 100B
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

name=gpt2_7B
shards=edu_fineweb100B/edu_fineweb
flags=(-e d72 -t 1024 -d 2097152 -l 1.2e-4 -q 0.1 -x 47000 -s 5000 -g 144 -sl 7.0 -sg 7.0 --save-minutes 30 -nk 2)
recipe "$@"
