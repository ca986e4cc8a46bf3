"""Which frame of a stack is the user's line."""

import sys
import sysconfig
import threading
import types
from pathlib import Path

import jax
import pytest

from npu_emu.dispatch.sources import users_line


def line_among(*files):
    """The file that is chosen from a stack, whose innermost frame comes first."""
    return users_line((str(file), 7) for file in (jax.__file__, *files)).removesuffix(":7")


@pytest.fixture
def installed_by_target(tmp_path):
    """As `pip install --target .` leaves a project's folder."""
    (tmp_path / "layers-1.0.dist-info").mkdir()
    (tmp_path / "layers-1.0.dist-info/RECORD").write_text("layers/linear.py,sha256=x,10\n")
    return tmp_path / "layers/linear.py"


@pytest.mark.parametrize(
    "library",
    [
        "/home/a/.local/lib/python3.11/site-packages/layers/linear.py",
        "/usr/lib/python3/dist-packages/layers/linear.py",
        "/opt/layers-1.0.egg/layers/linear.py",
        "<frozen runpy>",
        "<eval_with_key>.3",
        threading.__file__,
    ],
)
def test_a_library_is_passed_over(library):
    assert line_among(library, "/home/a/model.py", "/home/a/train.py") == "/home/a/model.py"


@pytest.mark.parametrize(
    "own",
    [
        "/home/a/site-packages-notes/model.py",
        "/home/a/torch/model.py",
        f"{sysconfig.get_path('stdlib')}-work/model.py",
        f"{Path(jax.__file__).parent}_models/model.py".replace("site-packages", "code"),
        "<stdin>",
    ],
)
def test_a_like_name_is_the_users(own):
    assert line_among(own, "/home/a/train.py") == own


def test_a_folder_may_hold_both(installed_by_target, tmp_path):
    own = tmp_path / "layers/mine.py"
    assert line_among(installed_by_target, own, "/home/a/train.py") == str(own)


def test_links_are_followed(installed_by_target, tmp_path):
    (tmp_path / "link").symlink_to(installed_by_target.parent)
    assert line_among(tmp_path / "link/linear.py", "train.py") == "train.py"


def test_a_checkout_of_a_framework(tmp_path, monkeypatch):
    checkout = types.SimpleNamespace(__path__=[str(tmp_path / "timm")])
    monkeypatch.setitem(sys.modules, "timm", checkout)
    layer, own = tmp_path / "timm/layers.py", tmp_path / "timm_models/train.py"
    assert line_among(layer, own, "main.py") == str(own)
    # With no line of the user's, an installed program's says more than the framework's.
    program = "/venv/site-packages/trainer/main.py"
    assert line_among(layer, program, "<frozen runpy>") == program
    assert line_among(layer, threading.__file__) == str(layer)
    assert line_among() == ""
