"""A progress bar that imports tqdm only for slow work on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

_DELAY_SECONDS = 0.5
_REDRAW_SECONDS = 0.2


class ProgressCounter:
    completed: float = 0

    def update(self, n: float = 1) -> None:
        self.completed += n


@contextmanager
def show_progress(
    *, total: float | None = None, description: str = "", unit: str = ""
) -> Iterator[ProgressCounter]:
    """Draw a bar on standard error after `_DELAY_SECONDS`, if that stream is a terminal.

    A thread redraws the bar, so it also appears during one long step. Without ``total`` and
    ``unit``, it shows only the elapsed time.
    """
    counter = ProgressCounter()
    if sys.stderr is None or not sys.stderr.isatty():
        yield counter
        return

    def draw_bar() -> None:
        if _DELAY_SECONDS and finished.wait(_DELAY_SECONDS):
            return
        from tqdm import tqdm

        with tqdm(
            total=total,
            initial=counter.completed,
            desc=description,
            unit=unit or "it",
            unit_scale=total is None or total >= 10_000,
            bar_format=None if total or unit else "{desc}: {elapsed}",
            leave=False,
            miniters=0,
        ) as bar:
            while not finished.wait(_REDRAW_SECONDS):
                bar.update(counter.completed - bar.n)

    finished, thread = Event(), Thread(target=draw_bar, daemon=True)
    thread.start()
    try:
        yield counter
    finally:
        finished.set()
        thread.join()
