#!/usr/bin/env bash
# GPT-2 124M on 10B tokens of FineWeb, as in llm.c.
# Data: gpt2tool prepare fineweb
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

name=gpt2_124M
shards=fineweb10B/fineweb
flags=(-e d12 -b 64 -t 1024 -d 524288 -r 0 -l 6e-4 -q 0 -n 5000 -s 20000 -g 144)
recipe "$@"
