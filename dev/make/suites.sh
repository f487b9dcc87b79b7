#!/usr/bin/env bash
# suites.sh COMMAND...: runs each pytest command. A selection may leave some of them without a test, but not all.
set -uo pipefail

NOTHING_SELECTED=5
status=$NOTHING_SELECTED
for command in "$@"; do
    echo "$command"
    sh -c "$command"
    ended=$?
    if ((ended != NOTHING_SELECTED && (status == 0 || status == NOTHING_SELECTED))); then status=$ended; fi
done
exit $status
