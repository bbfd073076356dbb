import errno
import os
import signal
import subprocess
import sys
import time

import pytest

from pto_inductor import cache

# Imports the module alone, without torch, so that eight processes start quickly.
BUILDER = f"""
import runpy, sys, time
cache = runpy.run_path({cache.__file__!r}, run_name="cache")

def build(scratch):
    with open(sys.argv[1], "a") as log:
        log.write("x")
    time.sleep(float(sys.argv[2]))
    return b"library"

print(cache["library"]("key", build).read_bytes()[:7])
"""


@pytest.fixture(autouse=True)
def root(monkeypatch, tmp_path):
    monkeypatch.setenv("PTO_CACHE_DIR", str(tmp_path / "my 缓存"))
    return tmp_path / "my 缓存"


class Builder:
    builds = 0

    def __call__(self, scratch):
        self.builds += 1
        return b"library"


def start_builder(log, seconds):
    return subprocess.Popen(
        [sys.executable, "-c", BUILDER, str(log), str(seconds)], stdout=subprocess.PIPE, text=True
    )


def test_a_text_is_kept_under_its_hash_and_mended(root):
    path = cache.store_text("# 核\n")
    assert path.is_relative_to(root)
    assert path != cache.store_text("# other\n")
    path.write_text("altered")
    assert cache.store_text("# 核\n").read_bytes() == "# 核\n".encode()


def test_the_folder_is_private(root):
    path = cache.library("key", Builder())
    assert [part.stat().st_mode & 0o077 for part in (root, path.parent, path)] == [0, 0, 0]


def test_eight_processes_build_once(tmp_path):
    builders = [start_builder(tmp_path / "log", 0.3) for _ in range(8)]
    assert [builder.communicate(timeout=60)[0] for builder in builders] == ["b'library'\n"] * 8
    assert (tmp_path / "log").read_text() == "x"


def test_a_killed_build_leaves_no_entry_and_no_lock(root, tmp_path):
    with start_builder(tmp_path / "log", 60) as builder:
        while not (tmp_path / "log").exists() and builder.poll() is None:
            time.sleep(0.02)
        builder.kill()
    assert builder.returncode == -signal.SIGKILL
    assert cache.entries() == []
    assert cache.library("key", Builder()).read_bytes().startswith(b"library")
    assert not list(root.glob("*/.build*"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(b"L" + path.read_bytes()[1:]),
        lambda path: cache.library("other", Builder()).replace(path),
        lambda path: path.chmod(0o666),
        lambda path: path.unlink(),
    ],
    ids=["empty", "truncated", "altered", "swapped", "writable by others", "deleted"],
)
def test_a_damaged_library_is_a_miss(damage):
    build = Builder()
    path = cache.library("key", build)
    sound = cache.library("key", build).read_bytes()
    assert build.builds == 1
    damage(path)
    assert cache.library("key", build).read_bytes() == sound
    assert build.builds == 2


@pytest.mark.parametrize("fault", ["shared", "foreign"])
def test_a_folder_that_others_could_write_is_not_used(root, fault):
    planted = cache.library(fault, lambda scratch: b"planted")
    if fault == "shared":
        root.chmod(0o777)
    elif os.geteuid() == 0:
        os.chown(planted.parent, 12345, -1)
    else:
        pytest.skip("only root can give a folder away")
    with pytest.warns(UserWarning, match="other users can write"):
        assert cache.library(fault, Builder()).read_bytes().startswith(b"library")


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_read_only_or_full_disk_costs_only_the_caching(monkeypatch, root, code):
    kept, replace = cache.library("kept", Builder()), os.replace

    def refuse(source, target):
        if target.is_relative_to(root):
            raise OSError(code, os.strerror(code))
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse)
    assert cache.library("kept", Builder()) == kept
    with pytest.warns(UserWarning, match=os.strerror(code)):
        assert cache.library(f"new{code}", Builder()).read_bytes().startswith(b"library")
        cache.write(cache.RECORDS, f"{code}.json", b"{}")
    assert cache.read(cache.RECORDS, f"{code}.json") == b"{}"
    assert not list(root.glob("*/.partial*"))


def test_a_file_in_place_of_the_folder(root):
    root.write_text("")
    with pytest.warns(UserWarning, match="PTO_CACHE_DIR"):
        assert cache.store_text("text").read_text() == "text"
    assert cache.entries() == []


def test_clear_keeps_records_unless_asked_and_files_that_are_not_ours(root):
    cache.store_text("text")
    cache.library(cache.digest("key"), Builder())
    cache.write(cache.RECORDS, "a.json", b"{}")
    mine = [root / "notes.txt", root / cache.SOURCES / "main.py"]
    for path in mine:
        path.write_text("mine")
    assert [entry.kind for entry in cache.clear()] == [cache.SOURCES, cache.LIBRARIES]
    assert [entry.path.name for entry in cache.entries()] == ["a.json"]
    cache.clear(records=True)
    assert cache.entries() == []
    assert all(path.exists() for path in mine)
