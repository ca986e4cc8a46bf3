"""The journal puts back what a process did to files, and harms no other file."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from npu_emu.run.against import journal

PRELUDE = "import os, runpy, shutil, sys; runpy.run_path(sys.argv[1])['install'](sys.argv[2])\n"


def contents(folder):
    return {
        x: os.readlink(x) if x.is_symlink() else x.is_dir() or x.read_text()
        for x in folder.rglob("*")
    }


@pytest.mark.parametrize(
    "script",
    [
        "os.remove('last'); os.link('best', 'last')",
        "open('best', 'a').write('1'); open('twin', 'a').write('2')",
        "os.link('last', 'new'); open('new', 'w').write('1')",
        "os.remove('last'); os.symlink('best', 'last')",
        "open('link', 'w').write('1'); os.remove('link')",
        "open('new', 'w').write('1'); os.replace('new', 'best')",
        "shutil.rmtree('run'); os.symlink('.', 'run')",
        "os.rename('run', 'moved'); open('moved/best', 'w'); open('run', 'w')",
        "os.rename('cache/download', 'mine')",
    ],
)
def test_every_file_is_as_before(script, tmp_path):
    work, notes = tmp_path / "work", tmp_path / "own" / "journal"
    for folder in (work / "run", work / "cache", notes):
        folder.mkdir(parents=True)
    for name in ("best", "last", "run/best", "cache/download"):
        Path(work, name).write_text(name)
    (work / "twin").hardlink_to(work / "best")
    (work / "link").symlink_to("last")
    before = contents(work)
    command = [sys.executable, "-IS", "-c", PRELUDE + script, journal.__file__, notes]
    subprocess.run(command, cwd=work, env={"XDG_CACHE_HOME": str(work / "cache")}, check=True)
    assert contents(work) != before
    assert journal.Journal(str(notes)).undo() == []
    assert contents(work) == before
