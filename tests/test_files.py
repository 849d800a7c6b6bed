"""Outputs land as `cp` would put them, and nothing is left behind."""

import os
import stat
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

import tedsl
from tedsl.support.files import staging
from tests.driver.test_export import adder


def write(path, text="new"):
    with staging(path) as (staged,):
        staged.write_text(text)


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").write_text("old")
    return tmp_path / "old"


def test_a_file_keeps_its_mode(old):
    old.chmod(0o600)
    write(old)
    assert (old.read_text(), stat.S_IMODE(old.stat().st_mode)) == ("new", 0o600)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_link_is_written_through(link, old):
    link(name := old.with_name("link"), old)
    write(name)
    assert old.read_text() == "new" and name.samefile(old)


def test_a_link_to_nothing_is_refused(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "absent")
    with pytest.raises(tedsl.CallError, match="link to nothing"):
        write(tmp_path / "link")


def test_a_library_goes_down_a_pipe_with_no_header(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    adder().export_library(pipe)
    reader.join()
    assert pipe.is_fifo() and list(tmp_path.iterdir()) == [pipe]
    (tmp_path / "k.so").write_bytes(*received)
    assert tedsl.load_module(tmp_path / "k.so").entry_name == "default_function"


def test_the_next_output_removes_what_a_killed_process_left_but_not_a_live_ones(tmp_path):
    script = """
import pathlib, sys
from tedsl.support.files import staging
with staging(pathlib.Path(sys.argv[1], "theirs")):
    print(flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[1]}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as child:
        child.stdout.readline()
        write(tmp_path / "ours")
        assert len(list(tmp_path.iterdir())) == 2
        child.terminate()
        child.wait()
    write(tmp_path / "ours")
    assert list(tmp_path.iterdir()) == [tmp_path / "ours"]


def test_an_unusable_temporary_folder_is_named(tmp_path, monkeypatch):
    adder().export_library(tmp_path / "k.so")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(tedsl.CallError, match="TMPDIR"):
        tedsl.load_module(tmp_path / "k.so")
