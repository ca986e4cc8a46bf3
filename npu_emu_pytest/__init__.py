"""npu-emu's pytest plugin.

It is a package of its own, and imports `npu_emu` late, so that projects which do not use it never
pay for importing JAX.
"""

import contextlib
import itertools
import re
import sys
from collections.abc import Generator, Iterator
from typing import Any

import pytest

_SETTINGS = "_npu_settings"
# A list is a choice of values, except where one value is itself a list of names.
_TAKE_LISTS = ("keep_dtype", "customize_dtypes", "optypelist_for_implmode")


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add `--npu-update`."""
    parser.addoption("--npu-update", action="store_true", help="write npu_baseline's files anew")


def pytest_configure(config: pytest.Config) -> None:
    """Declare the marker."""
    config.addinivalue_line(
        "markers", "npu(**settings): run under each combination of npu-emu's settings"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Run a marked test once for each combination. A closer marker outranks a further one."""
    markers = list(metafunc.definition.iter_markers("npu"))
    if not markers:
        return
    if any(marker.args for marker in markers):
        raise TypeError("The npu marker takes keywords, as in npu(chip=['910A', '910B']).")
    given = {name: x for marker in reversed(markers) for name, x in marker.kwargs.items()}
    choices = {name: _choices(name, value) for name, value in given.items()}
    combinations = [
        dict(zip(choices, xs, strict=True)) for xs in itertools.product(*choices.values())
    ]
    metafunc.parametrize(_SETTINGS, combinations, indirect=True, ids=_label)


def _label(settings: dict[str, Any]) -> str:
    words = (x if isinstance(x, str) else f"{name}={x}" for name, x in settings.items())
    return re.sub(r"[^\w=./-]", "_", "-".join(words), flags=re.ASCII) or "npu"


def _choices(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value]
    if not value:
        raise ValueError(f"The npu marker's {name} is empty, so the test would never run.")
    is_one = name in _TAKE_LISTS and all(isinstance(x, str) for x in value)
    return [value] if is_one else list(value)


@pytest.fixture(autouse=True)
def _npu_settings(request: pytest.FixtureRequest) -> Iterator[dict[str, Any] | None]:
    """Apply the marker's settings, and afterwards undo what the test changed."""
    chosen = getattr(request, "param", None)
    if chosen is None and "npu_emu" not in sys.modules:
        yield None
        if "npu_emu" in sys.modules:  # The test imported it.
            from npu_emu.accuracy.isolation import reset

            reset()
        return

    import npu_emu
    from npu_emu.accuracy.isolation import isolated

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(isolated(chosen or {}))
        except npu_emu.UnsupportedOnChip as refusal:
            pytest.skip(str(refusal))
        yield chosen


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    """Skip a marked test if its chip cannot run it."""
    if not item.get_closest_marker("npu"):
        return (yield)
    from precision.errors import NoRule, UnsupportedOnChip

    try:
        return (yield)
    except UnsupportedOnChip as refusal:
        if isinstance(refusal, NoRule):
            raise
        raise pytest.skip.Exception(str(refusal), _use_item_location=True) from None


@pytest.fixture
def npu_baseline(request: pytest.FixtureRequest, _npu_settings: dict[str, Any] | None) -> Any:
    """`npu_baseline(result, name="", **tolerance)` compares a result with the stored one."""
    from npu_emu.accuracy.baselines import Baseline

    test = "::".join([*([request.cls.__qualname__] if request.cls else []), request.node.name])
    if _npu_settings is not None:  # The resolved settings are the key, however they were spelt.
        name, bracket, parameters = test.partition("[")
        test = name + bracket + parameters.replace(_label(_npu_settings), "", 1)
    folder = request.path.parent / "npu_baselines" / request.path.stem
    return Baseline(folder, test, request.config.getoption("--npu-update"))
