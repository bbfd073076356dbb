"""A progress bar that appears only on a terminal, and only once a simulation has taken a while."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

DELAY_SECONDS = 2.0


@contextmanager
def progress_bar(name: str, blocks: int) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each block."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("simulating {task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.completed}/{task.total} blocks"),
        progress.TimeElapsedColumn(),
        console=Console(file=sys.stderr),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task(name, total=blocks)
    timer = threading.Timer(DELAY_SECONDS, bar.start)
    timer.start()
    try:
        yield lambda: bar.advance(task)
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
