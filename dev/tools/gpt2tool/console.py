"""Notices and progress, both on stderr."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

SECONDS_BETWEEN_LOG_LINES = 10


def notice(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


class Progress:
    """Counts bytes: a bar on a terminal, and elsewhere a plain line now and then."""

    def __init__(self, label: str, total: int | None) -> None:
        self._label, self._total, self._done = label, total, 0
        self._started = self._logged = time.monotonic()
        self._bar = tqdm(desc=label, total=total, unit="B", unit_scale=True, leave=False, disable=None)

    def relabel(self, label: str) -> None:
        self._label = label
        self._bar.set_description_str(label, refresh=False)

    def advance(self, count: int) -> None:
        self._done += count
        self._bar.update(count)
        if self._bar.disable and (now := time.monotonic()) - self._logged >= SECONDS_BETWEEN_LOG_LINES:
            self._logged = now
            elapsed = now - self._started
            notice(tqdm.format_meter(self._done, self._total or 0, elapsed, 0, self._label, unit="B", unit_scale=True))

    def close(self) -> None:
        self._bar.close()


@contextmanager
def progress_of(label: str, total: int | None) -> Iterator[Progress]:
    progress = Progress(label, total)
    try:
        yield progress
    finally:
        progress.close()
