"""Saves that go on after their call has returned: their order, their failures, and the exit."""

# Its exit handler stops the thread pools that fsspec's back ends use. Ours must run before that,
# and so be registered after it.
import concurrent.futures.thread
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Hashable
from concurrent.futures import Future

from torchcask.records import platform
from torchcask.records.locations import Location, is_url, resolve

# A new snapshot waits while several earlier ones, of more than this many bytes, are unwritten.
_WAITING_BYTES = 256 << 20
_HEAD_START_SECONDS = 0.001


class _Save(Future[None]):
    """A future that knows whether anyone has been told its outcome."""

    def __init__(self, target: Hashable, size: int) -> None:
        super().__init__()
        self.target = target
        self.size = size
        self.is_told = False
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_told = True
        return error

    def failure(self) -> BaseException | None:
        """Waits for the outcome, without counting as the caller's question."""
        return super().exception()


class _Saves:
    """This process's saves that are unfinished, or whose failure is untold, oldest first."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.open: list[_Save] = []
        self.is_exiting = False

    def unfinished(self) -> list[_Save]:
        with self.lock:
            return [save for save in self.open if not save.done()]

    def take_failures(self, but: object = None) -> list[BaseException]:
        """The untold failures. Every finished save is forgotten, `but` one."""
        with self.lock:
            finished = [save for save in self.open if save.done() and save is not but]
            self.open = [save for save in self.open if save not in finished]
        return [error for save in finished if not save.is_told and (error := save.failure())]


_saves = _Saves()


def _target_of(dest: Location) -> Hashable:
    """The same for all spellings of one destination."""
    if not isinstance(dest, str | bytes | os.PathLike):
        return id(dest)
    target = str(resolve(dest, "write"))
    return target if is_url(target) else os.path.realpath(target)


def wait_for_turn(dest: Location) -> None:
    """Returns once no earlier background save can land on `dest`."""
    for save in _saves.unfinished():
        if save.target == _target_of(dest):
            save.failure()


def wait_for_room() -> None:
    """Keeps a caller who saves faster than the disk writes from filling the memory."""
    while len(saves := _saves.unfinished()) > 1 and sum(s.size for s in saves) > _WAITING_BYTES:
        concurrent.futures.wait(saves, return_when=concurrent.futures.FIRST_COMPLETED)


def start(write: Callable[[], None], dest: Location, size: int) -> Future[None]:
    """Calls `write` on a thread, after the earlier saves to `dest`. It holds `size` bytes."""
    save = _Save(_target_of(dest), size)
    with _saves.lock:
        earlier = [each for each in _saves.open if each.target == save.target]
        _saves.open.append(save)

    def run() -> None:
        try:
            # A new thread takes the interpreter's lock. This lets the caller return first.
            time.sleep(_HEAD_START_SECONDS)
            concurrent.futures.wait(earlier)
            earlier.clear()
            write()
        except BaseException as error:
            save.set_exception(error)
        else:
            save.set_result(None)

    if _saves.is_exiting or not _try_on_thread(run):
        run()
    return save


def _try_on_thread(run: Callable[[], None]) -> bool:
    try:
        threading.Thread(target=run, name="torchcask-save", daemon=False).start()
    except RuntimeError:  # The process may have no more threads.
        return False
    return True


def raise_untold_failure(latest: Future[None] | None) -> None:
    """Raises the error of a background save before `latest`, whose future nobody has asked."""
    failures = _saves.take_failures(but=latest)
    for failure in failures[1:]:
        _print_failure(failure)
    if failures:
        error = failures[0]
        if error.args and isinstance(error.args[0], str):
            note = "(That was an earlier save, in the background. This one has gone ahead.)"
            error.args = (f"{error.args[0]} {note}", *error.args[1:])
        raise error


def _print_failure(error: BaseException) -> None:
    print("torchcask: a background save has failed:", file=sys.stderr)
    traceback.print_exception(error)


def _finish_at_exit() -> None:
    _saves.is_exiting = True
    concurrent.futures.wait(_saves.unfinished())
    failures = _saves.take_failures()
    for failure in failures:
        _print_failure(failure)
    if failures:
        platform.exit_with_failure_later()


if hasattr(os, "register_at_fork"):
    # A child has none of the threads, and must not wait for them.
    os.register_at_fork(after_in_child=_saves.reset)
try:
    # Unlike `atexit`, this also runs in the children of `multiprocessing`, and while threads work.
    threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
except RuntimeError:
    _saves.is_exiting = True
