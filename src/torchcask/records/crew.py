"""Threads that read and hash while the caller works on."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable

_MOST_THREADS = 16


class Crew:
    """Threads that work through tasks. Leaving the block waits for them, or stops them."""

    def __init__(self, tasks: Iterable[Callable[[], object]], size: int | None = None) -> None:
        self.tasks = deque(tasks)  # a task may add more
        self.is_awaited = False
        self._errors: list[BaseException] = []
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        count = min(size or cores or 1, _MOST_THREADS, len(self.tasks))
        # The caller is the last worker.
        self._threads = [threading.Thread(target=self._run) for _ in range(count - 1)]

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

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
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
            # Both refer back to this object, and those cycles would hold the tasks' memory.
            self.tasks.clear()
            self._errors.clear()


def run_all(tasks: Iterable[Callable[[], object]], size: int | None = None) -> None:
    with Crew(tasks, size):
        pass
