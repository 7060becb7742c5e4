"""Saves and loads with the calls of Linux hidden, or changed to behave as on Windows or macOS."""

import errno
import fcntl
import io
import json
import mmap
import ntpath
import os
import signal
import stat
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import PureWindowsPath

import pytest
import torch

import torchcask
from tests.support.processes import python
from tests.support.small import LAYOUTS, mlp
from torchcask.records import platform, staging
from torchcask.records.locations import resolve
from torchcask.records.sources import FileSource, from_object, from_path

X = torch.ones(2, 4)
# At this width the first weight is large enough to be mapped from a directory.
WIDTH = 70_000

UNIX_ONLY = [
    "os.preadv",
    "os.pread",
    "fcntl",
    "os.fchown",
    "os.fchmod",
    "ctypes.CDLL",
    "os.uname",
    "os.O_DIRECTORY",
    "os.O_NONBLOCK",
    "os.O_TMPFILE",
    "os.posix_fadvise",
    "os.sched_getaffinity",
    "mmap.MAP_PRIVATE",
    "mmap.PROT_READ",
    "mmap.PROT_WRITE",
    "mmap.madvise",
    "time.thread_time",
]

# Each case runs in a fork of one process that has imported torch, and not yet torchcask.
CASES = """
    import ctypes, errno, importlib, io, json, mmap, os, pathlib, shutil, signal, tempfile, time
    import traceback
    from concurrent.futures import ThreadPoolExecutor
    import torch

    folder = pathlib.Path(sys.argv[1])
    X = torch.ones(2, 4)
    eager = torch.load(folder / "eager")

    def hide(name):
        if name == "fcntl":
            sys.modules["fcntl"] = None
        elif name == "ctypes.CDLL":
            class NamedLibrary(ctypes.CDLL):
                def __init__(self, name, *args, **kwargs):
                    super().__init__(os.fspath(name), *args, **kwargs)
            ctypes.CDLL = NamedLibrary
        elif name == "mmap.madvise":
            mmap.mmap = type("mmap", (mmap.mmap,), {"madvise": property()})
        elif name == "windows":
            behave_as_windows()
        else:
            module, _, attribute = name.partition(".")
            delattr(sys.modules[module], attribute)

    def open_paths():
        paths = {os.path.realpath(link) for link in pathlib.Path("/proc/self/fd").iterdir()}
        return paths | set(pathlib.Path("/proc/self/maps").read_text().split())

    def behave_as_windows():
        real_open, real_replace, real_mmap = os.open, os.replace, mmap.mmap

        def open_no_folder(path, flags, mode=0o777):
            if os.path.isdir(path):
                raise PermissionError(errno.EACCES, "Permission denied")
            # Like O_BINARY, this flag is among those that Python's own `open` passes.
            assert flags & os.O_CLOEXEC or not path.startswith(str(folder)), "text mode"
            return real_open(path, flags, mode)

        def replace_if_closed(old, new):
            if {old, new} & open_paths():
                error = PermissionError(errno.EACCES, "Access is denied")
                error.winerror = 5
                raise error
            real_replace(old, new)

        def windows_mmap(fileno, length, tagname=None, access=0, offset=0):
            assert tagname is None
            if fileno != -1:
                os.lseek(fileno, 0, os.SEEK_SET)
            return real_mmap(fileno, length, access=access, offset=offset)

        os.open, os.replace, mmap.mmap = open_no_folder, replace_if_closed, windows_mmap
        signal.CTRL_C_EVENT = 0
        del os.fork

    def refuses(kind, text, function, *args, **kwargs):
        try:
            function(*args, **kwargs)
        except kind as error:
            assert text in str(error), error
        else:
            raise AssertionError(f"no {kind.__name__}")

    def check_layout(torchcask, work, layout, is_windows):
        def save(seed, dest):
            torchcask.convert(folder / f"{seed}.cask", dest, layout=layout, force=True)

        def check(src, seed=1, **options):
            module = torchcask.load(src, **options)
            assert torch.equal(module(X), eager[seed])
            return module

        path = work / layout
        save(0, path)
        index = path / "torchcask.json" if layout == "directory" else path
        index.chmod(0o640)
        save(1, path)
        assert index.stat().st_mode & 0o777 == 0o640
        assert contents(path) == contents(folder / "expected" / layout)
        check(path.as_uri())

        mapped = check(path, mmap=True)
        is_mapped = any(each.startswith(str(path)) for each in open_paths())
        assert is_mapped == (layout in ("cask", "zip", "directory"))
        for weight in mapped.parameters():
            weight.data.zero_()
        if is_windows and is_mapped:
            refuses(torchcask.AccessError, "mmap=True", save, 1, path)
        del mapped, weight

        with torchcask.open(path) as archive, ThreadPoolExecutor(4) as pool:
            archive.verify()
            weight = archive.tensors["0.weight"]
            expected = weight.read()
            for found in pool.map(lambda _: weight.read(), range(8)):
                assert torch.equal(found, expected)

        if layout != "directory":
            with open(path, "rb") as file:
                check(file)
                check(file, mmap=True)
                assert file.read() == path.read_bytes()
            save(1, memory := io.BytesIO())
            check(io.BytesIO(memory.getvalue()))
            check(Stream(memory.getvalue()))

        largest = max([path, *path.rglob("*")], key=lambda each: each.stat().st_size)
        data = bytearray(largest.read_bytes())
        data[len(data) // 2] ^= 1
        largest.write_bytes(data)
        for mapped in (False, True):
            refuses(torchcask.DamagedError, "fetch it again", torchcask.load, path, mmap=mapped)
        if layout == "directory":
            largest.unlink()
            os.mkfifo(largest)
            refuses(torchcask.DamagedError, "not a regular file", torchcask.load, path)
            refuses(torchcask.AccessError, "Not a directory", save, 1, folder / "eager")

    class Stream(io.BytesIO):
        def seekable(self):
            return False

    def contents(path):
        files = [each for each in [path, *path.rglob("*")] if each.is_file()]
        return {each.relative_to(path): each.read_bytes() for each in files}

    def run(work, hidden, layouts, is_imported_first):
        if is_imported_first:
            import torchcask
            torchcask.load(folder / "0.cask", mmap=True)
        for name in hidden:
            hide(name)
        # These two choose their calls when they are imported.
        os.supports_dir_fd = set()
        importlib.reload(shutil)
        importlib.reload(tempfile)
        import torchcask
        for layout in layouts:
            check_layout(torchcask, work, layout, "windows" in hidden)
        assert sorted(os.listdir(work)) == sorted(layouts)

    failures = {}
    for name, case in json.loads(sys.argv[2]).items():
        work = pathlib.Path(tempfile.mkdtemp(dir=folder))
        report = work.with_suffix(".txt")
        if not (child := os.fork()):
            signal.alarm(120)
            try:
                run(work, **case)
                report.write_text("")
            except BaseException:
                report.write_text(traceback.format_exc())
            os._exit(0)
        _, status = os.waitpid(child, 0)
        failures[name] = f"status {status}" if status else report.read_text()
        shutil.rmtree(work)
    print(json.dumps(failures))
"""


def case(hidden, layouts=LAYOUTS, is_imported_first=False):
    return {"hidden": hidden, "layouts": layouts, "is_imported_first": is_imported_first}


SYSTEMS = {
    **{f"no {name}": case([name], ["cask", "directory"]) for name in UNIX_ONLY},
    "none of them": case(UNIX_ONLY),
    "none of them, hidden after a load": case(UNIX_ONLY, is_imported_first=True),
    "Windows": case([*UNIX_ONLY, "windows"]),
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("systems")
    programs = [mlp(WIDTH, seed) for seed in range(2)]
    for seed, program in enumerate(programs):
        torchcask.save(program, folder / f"{seed}.cask")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The order of a sum depends on it, and the other process has one.
    try:
        torch.save([program.module()(X).detach() for program in programs], folder / "eager")
    finally:
        torch.set_num_threads(threads)
    (folder / "expected").mkdir()
    for layout in LAYOUTS:
        torchcask.convert(folder / "1.cask", folder / "expected" / layout, layout=layout)
    return json.loads(python(CASES, folder, json.dumps(SYSTEMS)))


@pytest.mark.parametrize("system", SYSTEMS)
def test_files_are_written_read_and_checked_alike_on(system, failures):
    assert not failures[system], failures[system]


def test_a_model_is_saved_and_loaded_with_every_unix_call_hidden(path):
    code = """
        import ctypes, mmap, os, torch
        model = torch.nn.Linear(2100, 2100)  # This is enough to start the disk writing early.
        x = torch.ones(2100)
        program = torch.export.export(model, (x,))
        for name in sys.argv[2:]:
            module, _, attribute = name.partition(".")
            vars(sys.modules[module]).pop(attribute, None)
        sys.modules["fcntl"] = None
        def no_library(name, **options):
            raise OSError("no such library")
        ctypes.CDLL = no_library
        import torchcask
        for _ in range(2):
            torchcask.save(program, sys.argv[1])
        for mapped in (False, True):
            print(torch.equal(torchcask.load(sys.argv[1], mmap=mapped)(x), model(x)))
    """
    assert python(code, path, *UNIX_ONLY).split() == ["True", "True"]


@pytest.fixture
def data(path):
    path.write_bytes(data := os.urandom(50_000))
    return data


def read_in_parts(source, offset, sizes):
    buffers = [memoryview(bytearray(size)) for size in sizes]
    source.read_into(offset, buffers)
    return b"".join(buffers)


def test_preadv_stays_within_the_limits_of_macos(path, data, monkeypatch):
    real = os.preadv

    def limited(descriptor, buffers, offset):
        if len(buffers) > 1024 or sum(map(len, buffers)) >= 2**31:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", limited)
    source = from_path(str(path))
    assert read_in_parts(source, 5, [7, 0] * 3000) == data[5:21_005]
    untouched = memoryview(mmap.mmap(-1, 2**31))
    with pytest.raises(torchcask.DamagedError, match="ends before byte 50,000"):
        source.read_into(0, [untouched])
    assert untouched[: len(data)] == data


@pytest.mark.parametrize("hidden", [[], ["preadv"], ["preadv", "pread"]])
def test_short_reads_are_continued(path, data, hidden, monkeypatch):
    class Short(io.FileIO):
        def readinto(self, buffer):
            return super().readinto(buffer[:99])

    preadv, pread = os.preadv, os.pread
    monkeypatch.setattr(os, "preadv", lambda *args: min(preadv(*args), 99))
    monkeypatch.setattr(os, "pread", lambda *args: pread(*args)[:99])
    for name in hidden:
        monkeypatch.delattr(os, name)
    source = FileSource(Short(path))
    assert read_in_parts(source, 3, [50, 49, 1000, 0, 98, 1, 1]) == data[3:1202]
    with pytest.raises(torchcask.DamagedError, match="ends before byte 50,000"):
        source.read(49_000, 1001)


def test_threads_that_seek_in_one_file_disturb_neither_each_other_nor_its_owner(
    path, data, monkeypatch
):
    monkeypatch.delattr(os, "preadv")
    monkeypatch.delattr(os, "pread")
    with open(path, "rb", buffering=0) as file, ThreadPoolExecutor(4) as pool:
        sources = [from_object(file), from_object(file)]
        assert file.read(10) == data[:10]

        def read_many(thread):
            source = sources[thread % 2]
            offsets = range(thread, 40_000, 20)
            return all(source.read(at, 999) == data[at : at + 999] for at in offsets)

        assert all(pool.map(read_many, range(4)))
        assert file.read() == data[10:]


@pytest.fixture
def macos(monkeypatch):
    """Lists the syncs and renames. F_FULLFSYNC fails with `error`, if that is set."""
    system = types.SimpleNamespace(calls=[], error=None)
    replace = os.replace

    def note(call, descriptor):
        is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        system.calls.append(f"{call} {'folder' if is_folder else 'file'}")

    def full_sync(descriptor, command):
        assert command == 51
        if system.error:
            raise OSError(system.error, os.strerror(system.error))
        note("full", descriptor)

    def rename(old, new):
        system.calls.append("rename")
        replace(old, new)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda descriptor: note("fsync", descriptor))
    monkeypatch.setattr(os, "replace", rename)
    return system


def test_macos_empties_the_drives_cache_before_and_after_the_rename(path, macos):
    torchcask.save(mlp(), path)
    assert macos.calls == ["full file", "rename", "full folder"]


def test_macos_empties_the_drives_cache_once_for_all_records_of_a_directory(path, macos):
    torchcask.save(mlp(), path, layout="directory")
    count = len(torchcask.open(path).reader.records)
    assert macos.calls[: count + 2] == ["fsync file"] * count + ["full file", "rename"]
    assert macos.calls[-4:] == ["full file", "rename", "full folder", "full folder"]


def test_a_file_system_that_refuses_a_full_sync_gets_a_plain_one(path, macos):
    macos.error = errno.ENOTSUP
    torchcask.save(mlp(), path)
    assert macos.calls == ["fsync file", "rename", "fsync folder"]


def test_a_full_sync_that_loses_data_fails_the_save(path, macos):
    macos.error = errno.EIO
    with pytest.raises(torchcask.AccessError, match="Input/output error"):
        torchcask.save(mlp(), path)
    assert os.listdir(path.parent) == []


def test_windows_waits_for_a_file_that_is_briefly_open(path, monkeypatch):
    in_use = PermissionError(errno.EACCES, "The file is being used by another process")
    in_use.winerror = 32
    errors = [in_use, in_use]
    replace = os.replace

    def replace_when_free(old, new):
        if errors:
            raise errors.pop()
        replace(old, new)

    monkeypatch.setattr(os, "replace", replace_when_free)
    torchcask.save(mlp(), path)
    assert torch.equal(torchcask.load(path)(X), mlp().module()(X))


def test_windows_signals_no_process_and_goes_by_the_age_of_a_staging_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "CTRL_C_EVENT", 0, raising=False)
    monkeypatch.setattr(os, "kill", lambda *_: pytest.fail("os.kill was called"))
    recent = staging.new_staging(str(tmp_path))
    old = staging.new_staging(str(tmp_path))
    os.utime(old, (0, 0))
    torchcask.save(mlp(), tmp_path, layout="directory")
    assert staging.stagings(str(tmp_path)) == [recent]


@pytest.fixture
def windows_paths(monkeypatch):
    monkeypatch.setattr(platform, "os", types.SimpleNamespace(path=ntpath))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("file:///C:/my%20models/a.cask", r"C:\my models\a.cask"),
        ("file://localhost/c%3A/a.cask", r"C:\a.cask"),
        ("file://C:/a.cask", r"C:\a.cask"),
        ("file://server/share/a.cask", r"\\server\share\a.cask"),
        ("file:////server/share/a.cask", r"\\server\share\a.cask"),
        ("file:///models/a.cask", r"\models\a.cask"),
    ],
)
def test_file_urls_name_windows_drives_and_shares(url, expected, windows_paths):
    assert PureWindowsPath(resolve(url, "read")) == PureWindowsPath(expected)


def test_a_drive_in_a_file_url_is_a_folder_elsewhere():
    assert resolve("file:///C:/a.cask", "read") == "/C:/a.cask"


def test_record_paths_get_backslashes_on_windows(windows_paths):
    # Windows does not convert slashes in a path with this prefix.
    assert platform.join_path(r"\\?\C:\m", "records/storages/0") == r"\\?\C:\m\records\storages\0"


def test_a_small_first_block_does_not_use_up_the_trial_of_huge_pages(monkeypatch):
    from torchcask.records import memory

    asked = []
    monkeypatch.setattr(memory.platform, "ask_for_huge_pages", lambda *args: asked.append(args[2]))
    arena = memory.allocate_arena(16 << 20)
    chooser = memory.PageChooser()
    for start, size in (0, 4096), (4096, 8 << 20):
        with chooser.filling(arena, start, size, is_alone=False):
            arena[start : start + size] = bytes(size)
    assert asked == [8 << 20]
