"""Actions that wait for a module's import."""

import importlib
import sys
from pathlib import Path

from npu_emu.torch.imports import when_imported


def test_an_action_runs_once_its_module_is_whole(monkeypatch):
    Path("awaited_module.py").write_text("value = 3")
    monkeypatch.syspath_prepend(Path.cwd())
    seen = []
    when_imported("awaited_module", lambda: seen.append(sys.modules["awaited_module"].value))
    assert seen == []
    importlib.reload(importlib.import_module("awaited_module"))
    assert seen == [3]
    when_imported("awaited_module", lambda: seen.append("at once"))
    assert seen == [3, "at once"]
    del sys.modules["awaited_module"]
