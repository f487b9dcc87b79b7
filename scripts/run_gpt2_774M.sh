#!/usr/bin/env bash
# GPT-2 774M on 150B tokens of FineWeb, as in llm.c.
# Data: gpt2tool prepare fineweb --sample 100B
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

name=gpt2_774M
shards=fineweb100B/fineweb
flags=(-e d36 -b 32 -t 1024 -d 524288 -r 0 -l 2.5e-4 -q 0 -x 286102 -n 4000 -s 300000 -g 144)
recipe "$@"
