"""What the compiler writes to disk: its cache, and graphs for debugging or tuning."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from npu_emu.npu.errors import invalid_type
from npu_emu.state import observers
from npu_emu.state.context import GraphFolder
from npu_emu.state.store import set_for_process

_users_cache_config: dict[str, object] = {}  # JAX's options as they were before `use_cache`.


def folder(path: object) -> Path:
    """Create the folder `path` if it is missing, and return its absolute path."""
    if not isinstance(path, str | os.PathLike):
        raise invalid_type(f"Expected a folder's path, but got {path!r}.")
    found = Path(path).expanduser().absolute()
    found.mkdir(parents=True, exist_ok=True)
    return found


def use_cache(parent: str | Path | None, refresh: bool = False) -> None:
    """Point JAX's persistent cache at `parent/kernel_cache`, and empty it if `refresh`.

    A `parent` of None restores the user's own configuration of the cache.
    """
    config = dict(_users_cache_config)
    if parent is None:
        _users_cache_config.clear()
    else:
        cache = folder(Path(parent) / "kernel_cache")
        if refresh:
            for entry in cache.glob("jit_*-cache"):
                entry.unlink()
        config = {
            "jax_compilation_cache_dir": str(cache),
            "jax_persistent_cache_min_compile_time_secs": 0.0,  # Operators are small, but many.
        }
        for name in config:
            _users_cache_config.setdefault(name, getattr(jax.config, name))
    for name, value in config.items():
        jax.config.update(name, value)
    if config:
        compilation_cache.reset_cache()


def set_aoe(dump_path: str | os.PathLike[str]) -> None:
    """Write each operator's graph to the folder `dump_path`, as for the vendor's tuner, AOE.

    No tuning is done, and no result changes.

    >>> ne.npu.set_aoe("graphs"); _ = ne.exp(1.0)
    >>> [path.name for path in Path("graphs").glob("*.mlir")]
    ['Exp_....mlir']
    """
    set_for_process(tuning_graphs=GraphFolder(folder(dump_path), 2))


observers.subscribe(observers.Reset, lambda _: use_cache(None))
