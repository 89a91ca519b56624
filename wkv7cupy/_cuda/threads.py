"""Threads for a caller that may have outlived the main thread, whose end shuts down `concurrent.futures`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any


def start(thread: threading.Thread) -> bool:
    """Return whether it started. Python 3.12.0 to 3.12.2 start no thread once the main one has ended."""
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


def run_each(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Return the function's result for each item, found on other threads, as many at once as there are cores."""
    futures: list[Future] = [Future() for _ in items]
    tasks = iter(list(zip(futures, items)))

    def work() -> None:
        for future, item in tasks:
            try:
                future.set_result(function(item))
            except Exception as error:
                future.set_exception(error)

    for _ in range(min(len(items), os.cpu_count() or 1)):
        if not start(threading.Thread(target=work)):
            work()
    return [future.result() for future in futures]
