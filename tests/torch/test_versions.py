"""The versions of PyTorch that we take, and the two files that a new one may need changed."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import npu_emu.torch
from npu_emu.torch import patches
from npu_emu.torch.requirements import TESTED_VERSIONS

PACKAGE = Path(npu_emu.torch.__file__).parent
TREES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def test_the_extra_admits_the_tested_versions_and_no_others():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (admitted,) = (Requirement(x).specifier for x in project["optional-dependencies"]["torch"])
    releases = [f"{major}.{minor}" for major in range(1, 5) for minor in range(40)]
    for patch in (0, 9):
        assert tuple(x for x in releases if f"{x}.{patch}" in admitted) == TESTED_VERSIONS


@pytest.mark.parametrize(
    ("version", "module"),
    [("2.15.0+cpu", "torch"), pytest.param("2.1.3", "torch_npu", marks=pytest.mark.slow)],
)
def test_another_version_gets_one_message(version, module):
    Path("torch.py").write_text(f"__version__ = {version!r}")
    Path("train.py").write_text(f"try: import {module}\nexcept ImportError: print('on the CPU')")
    command = [sys.executable, "-m", "npu_emu", "run", "train.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    (message,) = done.stderr.splitlines()
    assert all(name in message for name in (*TESTED_VERSIONS, version))
    assert (done.returncode, done.stdout) == (1, "")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def our_members():
    """The private names that our own classes define."""
    names = {"_replace", "_getframe", "_host_class", "_host_to"}  # Python's, and two of tensors.
    for path in {*PACKAGE.rglob("*.py"), *(PACKAGE.parent / "npu").rglob("*.py")}:
        classes = (x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.ClassDef))
        for node in (x for owner in classes for x in ast.walk(owner) if path.name != "private.py"):
            if isinstance(node, ast.FunctionDef):
                names.add(node.name)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                names.add(node.attr)
    return names


def private_names(tree, ours=frozenset()):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) if name not in ours:
                names = [name]
            case ast.Import(names=aliases):
                names = [part for alias in aliases for part in alias.name.split(".")]
            case ast.ImportFrom(module=module, names=aliases) if module.startswith("torch"):
                names = [*module.split("."), *(alias.name for alias in aliases)]
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(name), *_]
            ):
                names = [name] if name not in ours else []
            case _:
                names = []
        yield from filter(is_private, names)


def assignments_to_pytorch(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del(), value=owner):
                pass
            case ast.Call(func=ast.Name(id="setattr" | "delattr" | "vars"), args=[owner, *_]):
                if node.func.id == "vars" and f"{ast.unparse(node)}." not in ast.unparse(tree):
                    continue
            case _:
                continue
        if ast.unparse(owner).partition(".")[0] in ("torch", "private"):
            yield ast.unparse(node)


def test_the_scans_find_what_they_look_for():
    tree = ast.parse(
        "import torch._a; from torch.b import _c; op._d; getattr(x, '_e'); self._own; x.__class__\n"
        "torch.f = 1; setattr(torch.Tensor, 'g', 1); vars(torch).update(h=1); 'i' in vars(torch.j)"
    )
    assert sorted(private_names(tree, {"_own"})) == ["_a", "_c", "_d", "_e"]
    assert len(list(assignments_to_pytorch(tree))) == 3


def test_private_names_are_in_one_module():
    ours = our_members()
    found = {path.name for path, tree in TREES.items() if list(private_names(tree, ours))}
    assert found == {"private.py"}


def test_no_module_assigns_to_pytorch():
    assert [line for tree in TREES.values() for line in assignments_to_pytorch(tree)] == []
    assert all(patch.reason and patch.changes for patch in patches.table())


# Prints each member of PyTorch's modules and classes that changes, and is in no patch.
COMPARISON = """
import inspect, sys, torch

def members():
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    classes = [x for m in modules for x in list(vars(m).values()) if issubclass(type(x), type)]
    return {id(owner): (owner, dict(vars(owner))) for owner in (*modules, *classes)}

def changes(before):
    for key, (owner, old) in before.items():
        for name, member in list(vars(owner).items()):
            if not (name in old and old[name] is member or inspect.ismodule(member)):
                yield key, name

def register(*args):  # What PyTorch itself adds for a new device is no patch of ours.
    start = members()
    pytorchs_register(*args)
    expected.update(changes(start))

registration, expected = torch.utils.backend_registration, set()
pytorchs_register = registration._setup_privateuseone_for_python_backend
registration._setup_privateuseone_for_python_backend = register
before = members()
import npu_emu.torch
from torch_npu.contrib import transfer_to_npu
expected |= {(id(p.owner), name) for p in npu_emu.torch.patches.table() for name in p.changes}
changed = set(changes(before))
assert (id(torch), "compile") in changed
print(*sorted(f"{before[key][0].__name__}.{name}" for key, name in changed - expected))
"""


def test_the_import_changes_nothing_that_the_table_lacks():
    done = subprocess.run(
        [sys.executable, "-c", COMPARISON], capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == ""
