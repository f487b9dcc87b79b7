#!/usr/bin/env bash
# GPT-2 1558M on 34B tokens of FineWeb-Edu, as in llm.c.
# Data: gpt2tool prepare fineweb-edu --sample 100B
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

name=gpt2_1558M
shards=edu_fineweb100B/edu_fineweb
flags=(-e d48 -b 16 -t 1024 -d 1048576 -r 0 -l 6e-4 -q 0.1 -x 32000 -n 2000 -s 300000 -g 384 -k cosine -ge 1)
recipe "$@"
