#!/usr/bin/env bash
# GPT-3 125M on 300B tokens of FineWeb, as in llm.c.
# Data: gpt2tool prepare fineweb --sample 100B
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

name=gpt3_125M
shards=fineweb100B/fineweb
flags=(-e gpt3:c768 -b 32 -t 2048 -d 524288 -r 0 -l 6e-4 -q 0.1 -x 572204 -n 10000 -s 20000 -g 144
    -nk 5 -nm 50000 -ge 1 -sl 7.0 -sg 7.0)
recipe "$@"
