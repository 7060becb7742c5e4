"""Threads that read and hash while the caller does other work."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeAlias

from torchcask.records.platform import usable_cores

_MOST_THREADS = 16

Task: TypeAlias = Callable[[], object]


class Crew:
    """Threads that work through tasks during a `with` block.

    At the end of the block, the caller helps with the tasks that are left and waits for the rest.
    After an error, in the block or in a task, no further task is started.

    Attributes:
        tasks: The tasks that have not started. A running task may add more.
        is_awaited: Whether the caller has reached the end of the block.
    """

    def __init__(self, tasks: Iterable[Task], size: int | None = None) -> None:
        """`size` is the most workers to use. The default is one for each core."""
        self.tasks = deque(tasks)
        self.is_awaited = False
        self._errors: list[BaseException] = []
        workers = min(size or usable_cores(), _MOST_THREADS, len(self.tasks))
        # The caller is the last worker.
        self._threads = [threading.Thread(target=self._run) for _ in range(workers - 1)]

    def _run(self) -> None:
        while not self._errors:
            try:
                task = self.tasks.popleft()
            except IndexError:
                return
            try:
                task()
            except BaseException as error:
                self._errors.append(error)

    def __enter__(self) -> None:
        for thread in self._threads:
            thread.start()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error:
            self._errors.append(error)
        self.is_awaited = True
        try:
            self._run()
            for thread in self._threads:
                thread.join()
            if self._errors and not error:
                raise self._errors[0]
        finally:
            # Tasks and tracebacks refer back to this object. Those cycles would keep the tasks'
            # memory until the next garbage collection.
            self.tasks.clear()
            self._errors.clear()


def run_all(tasks: Iterable[Task], size: int | None = None) -> None:
    """Runs the tasks on up to `size` threads, and raises the first error of any."""
    with Crew(tasks, size):
        pass
