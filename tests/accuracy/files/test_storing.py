"""Where a saved file goes."""

import os
import stat
from pathlib import Path

import pytest

from npu_emu.accuracy.files.storing import check_writable, write_atomically


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_links_and_modes_are_kept():
    Path("real").write_text("old")
    Path("real").chmod(0o640)
    os.symlink("real", "link")
    os.symlink("missing", "dangling")
    with open("real") as reader:
        write_atomically(Path("link"), b"new")
        assert reader.read() == "old"
    assert (Path("real").read_text(), mode("real")) == ("new", 0o640)

    write_atomically(Path("dangling"), b"made")
    Path("ordinary").write_text("")
    assert (Path("missing").read_text(), mode("missing")) == ("made", mode("ordinary"))

    os.link("real", "hard")
    write_atomically(Path("hard"), b"both")
    assert Path("link").read_text() == "both"
    assert sorted(os.listdir()) == ["dangling", "hard", "link", "missing", "ordinary", "real"]


def test_a_pipe_is_written_to():
    os.mkfifo("pipe")
    check_writable(Path("pipe"))  # It must not wait for a reader.
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(Path("pipe"), b"through")
        assert reader.read() == b"through"
    assert Path("pipe").is_fifo()


def test_standard_output_keeps_what_it_has(capfd):
    os.write(1, b"before ")  # Here it is a file, as after a shell's `>`.
    write_atomically(Path("/dev/stdout"), b"report")
    os.write(1, b" after")
    assert capfd.readouterr().out == "before report after"


@pytest.mark.parametrize("name", ["none/report", "file/report", "folder", "loop", "x" * 300])
def test_a_check_fails_as_the_write_does(name):
    Path("file").touch()
    Path("folder").mkdir()
    os.symlink("loop", "loop")
    with pytest.raises(OSError, match=name):
        check_writable(Path(name))
    with pytest.raises(OSError, match=name):
        write_atomically(Path(name), b"")
    check_writable(Path("good"))
    assert sorted(os.listdir()) == ["file", "folder", "loop"]
