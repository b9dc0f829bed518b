"""A progress bar on standard error, for work that lasts."""

import sys
import time

from ._checkpoint.files.blocks import Meter
from ._checkpoint.tools.describe import size_text

PATIENCE = 0.3  # Seconds before the bar first shows.
_WIDTH = 24


class Bar:
    """Shows only on a terminal, and leaves nothing behind once it is cleared."""

    def __init__(self) -> None:
        self._due = time.monotonic() + PATIENCE
        self._shown = 0

    def meter(self, title: str, total: int) -> Meter:
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if time.monotonic() >= self._due and sys.stderr.isatty():
                self._due = time.monotonic() + 0.1
                share = min(done / max(total, 1), 1)
                bar = "#" * int(share * _WIDTH)
                self._show(f"{title} [{bar:<{_WIDTH}}] {share:4.0%} of {size_text(total)}")

        return advance

    def clear(self) -> None:
        if self._shown:
            self._show("")

    def _show(self, text: str) -> None:
        print(text.ljust(self._shown), end="\r", file=sys.stderr, flush=True)
        self._shown = len(text)
