"""Training progress: progress bars, notes for the final summary, and background threads."""

import copy
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

from rich import progress
from rich.console import Console

AdvanceCallback = Callable[[float], None]
Result = TypeVar("Result")


class Progress:
    """Progress bars and summary notes. Bars are shown only if `console` is a terminal.

    Steps may run in several threads at once.
    """

    def __init__(self, console: Console | None = None) -> None:
        self.notes: list[str] = []
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            disable=console is None or not console.is_terminal,
        )

    def add_note(self, line: str) -> None:
        """Append `line` to the final summary."""
        self.notes.append(line)

    def with_separate_notes(self) -> "Progress":
        """Return a copy with the same bars and an empty note list, so that two threads' notes do not interleave."""
        clone = copy.copy(self)
        clone.notes = []
        return clone

    @contextmanager
    def track_step(self, label: str, total: float | None = None) -> Iterator[AdvanceCallback]:
        """Show a bar named `label`, and yield a callback that advances it by an amount out of `total`."""
        task_id = self._bars.add_task(label, total=total)
        self._bars.start()
        try:
            yield lambda amount: self._bars.advance(task_id, amount)
        finally:
            self._bars.remove_task(task_id)
            if not self._bars.disable and not self._bars.task_ids:
                self._bars.stop()


def run_in_background(function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Call `function(*arguments)` in a daemon thread, and return a future for its result.

    Unlike an executor's thread, it is not joined at exit after an error or Ctrl-C.
    """
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
