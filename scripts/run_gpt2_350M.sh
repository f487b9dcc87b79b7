#!/usr/bin/env bash
# GPT-2 350M on 31B tokens of FineWeb, as in llm.c.
# Data: gpt2tool prepare fineweb --sample 100B
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

name=gpt2_350M
shards=fineweb100B/fineweb
flags=(-e d24 -b 64 -t 1024 -d 524288 -r 0 -l 3e-4 -q 0 -x 60000 -n 2000 -s 100000 -g 144)
recipe "$@"
