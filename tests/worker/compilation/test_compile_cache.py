"""The compile cache's limit and repairs, on small programs."""

import datetime
import errno
import hashlib
import os
import random
import resource
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import jax
import numpy as np
import pytest

from podserve.config.errors import SetupError
from podserve.config.settings import Settings
from podserve.worker.compilation import compile_cache, compiles
from podserve.worker.compilation.executables import Executables
from podserve.worker.distributed.device import start_jax
from podserve.worker.distributed.mesh import StageMesh

KIB = 2**-20  # in GiB
X = np.arange(3, dtype="f4")


def settings(place=None, limit=10):
    return Settings(model="any", compile_cache_dir=place and str(place), compile_cache_gb=limit)


class Place:
    def __init__(self, url):
        self.url = str(url)
        self.files, self.root = fsspec.url_to_fs(self.url)

    def sizes(self):
        return {Path(info["name"]).name: info["size"] for info in self.files.ls(self.root, detail=True)}

    def put(self, name, data):
        self.files.pipe_file(f"{self.root}/{name}", data)

    def backdate(self, name, days):
        path, date = f"{self.root}/{name}", time.time() - days * 86400
        if "://" in self.url:
            self.files.store[path].modified = datetime.datetime.fromtimestamp(date, datetime.UTC)
        else:
            os.utime(path, (date, date))

    def open(self, limit):
        return compile_cache.open_compile_cache(settings(self.url, limit))


@pytest.fixture(params=["folder", "bucket"])
def place(request, tmp_path):
    return Place(tmp_path if request.param == "folder" else f"memory://{tmp_path.name}")


def entry(number):
    return f"step-{hashlib.sha256(bytes([number])).hexdigest()}{('.program', '.link', '-cache')[number % 3]}"


def start(place, limit=10, count=1):
    """Runs programs of ours and of JAX's as a new process would. Returns how many were compiled."""
    kept = Executables(StageMesh(start_jax(settings(place, limit))[:1]))
    misses = compiles.cache_misses()
    for number in range(count):
        ours = kept.find(f"add{number}")
        ours = ours or kept.compile(f"add{number}", jax.jit(lambda x, by=number: x + by).lower(X), None)
        assert ours(X).tolist() == (X + number).tolist()
        assert jax.jit(lambda x, by=number: x * by)(X).tolist() == (X * number).tolist()
    return compiles.cache_misses() - misses


def test_compiling_keeps_within_the_limit(place):
    start(place.url)
    limit = 3 * sum(place.sizes().values())
    start(place.url, limit / 2**30, count=8)
    assert limit / 3 < sum(place.sizes().values()) <= limit


def test_the_least_recently_used_go_first_and_a_users_files_never(place):
    theirs = ["notes.txt", "my-cache", "a.program", f"{entry(0)}.bak", f"{'0' * 64}.link"]
    for name in theirs:
        place.put(name, bytes(10_000))
        place.backdate(name, 100)
    left_by_a_kill = f"{entry(9)}.{'0' * 16}.partial"
    for age, name in enumerate([*map(entry, range(6)), left_by_a_kill], 1):
        place.put(name, bytes(1000))
        place.backdate(name, age)
    reader = place.open(8 * KIB)
    assert reader.read(entry(5)) == bytes(1000)
    reader.trim()
    place.open(4 * KIB).write(entry(6), bytes(1000))
    kept = {name for name in place.sizes() if not name.endswith(".used")}
    assert kept == {*theirs, entry(6), entry(5), entry(0)}


def test_an_entry_that_is_larger_than_the_limit_pushes_out_nothing(place):
    cache = place.open(4 * KIB)
    cache.write(entry(0), bytes(1000))
    cache.write(entry(1), bytes(5000))
    assert set(place.sizes()) == {entry(0)}


def test_those_who_share_a_folder_read_whole_entries_or_none(tmp_path, caplog):
    def use(seed):
        cache, rng, hits = Place(tmp_path).open(300 * KIB), random.Random(seed), 0
        for number in rng.choices(range(10), k=150):
            content = bytes([number]) * 50_000
            found = cache.read(entry(number))
            assert found in (None, content)
            hits += found is not None
            cache.write(entry(number), content)
        cache.trim()
        return hits

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(use, range(4)))
    assert sum(Place(tmp_path).sizes().values()) <= 300 * 1024
    assert "Cannot read" not in caplog.text and "Cannot tidy" not in caplog.text


DAMAGES = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[:-5],
    "garbage": lambda data: random.Random(0).randbytes(len(data)),
    "of another release": lambda data: zlib.compress(b"cpodserve.gone\nState\n."),  # a pickle of a missing class
    "deleted": lambda data: None,
}


@pytest.mark.filterwarnings("ignore:Error reading persistent compilation cache")
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_replaced_and_the_next_start_is_warm(place, damage):
    assert (start(place.url), start(place.url)) == (2, 0)
    whole = set(place.sizes())
    for ending, compiled in ("-cache", 1), (".program", 1), (".link", 0):
        (name,) = (name for name in whole if name.endswith(ending))
        damaged = DAMAGES[damage](place.files.cat_file(f"{place.root}/{name}"))
        if damaged is None:
            place.files.rm_file(f"{place.root}/{name}")
        else:
            place.put(name, damaged)
        assert (start(place.url), start(place.url)) == (compiled, 0), name
        assert set(place.sizes()) == whole and place.files.cat_file(f"{place.root}/{name}") != damaged


def test_a_full_disk_stops_no_start_and_leaves_no_broken_entry(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        assert start(tmp_path) == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file.suffix for file in tmp_path.iterdir()} <= {".link"}
    assert (start(tmp_path), start(tmp_path)) == (2, 0)


def test_a_read_only_disk_stops_no_start_and_its_entries_serve(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    def mkdir(path, *_):
        raise FileExistsError() if Path(path).exists() else refuse()

    start(tmp_path)
    # Permissions would not stop root, and mounting needs privileges.
    monkeypatch.setattr(os, "mkdir", mkdir)
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert start(tmp_path, count=2) == 2
    assert start(tmp_path / "new") == 2


def test_the_default_folder_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = tmp_path / "podserve" / "compiled"
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    start(None)
    assert any(folder.iterdir()) and {path.stat().st_mode & 0o777 for path in (folder, folder.parent)} == {0o700}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_default_folder_of_another_user_is_not_read(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    start(None)
    os.chown(tmp_path / "podserve", 12345, -1)
    assert start(None) == 2 and "belongs to another user" in caplog.text


def test_a_place_that_is_no_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for wrong in tmp_path / "file", "sg://bucket/compiled":
        with pytest.raises(SetupError, match="Choose another --compile-cache-dir"):
            start(wrong)
