"""`set_option`, and what each of its keys does."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from npu_emu.npu.backends import use_compatible_impl
from npu_emu.npu.debugging import compiler_files, dump
from npu_emu.npu.errors import invalid_parameter, invalid_type, invalid_value
from npu_emu.npu.runtime import RUNTIME
from npu_emu.npu.switches import set_compiler_switch
from npu_emu.state import observers
from npu_emu.state.context import GraphFolder
from npu_emu.state.store import configure, set_for_process
from precision.errors import suggestion
from precision.modes import EAGER_PRECISION_MODES

Values = dict[str, str]
Apply = Callable[[Values, str], None]  # Applies an option, given (all values, its new value).


class Option(NamedTuple):
    """A `set_option` key. `note` documents it. With no `apply`, its value has no effect."""

    note: str
    apply: Apply | None = None
    choices: tuple[str, ...] = ()
    deprecated: bool = False


def _setting(name: str, convert: Callable[[str], object] = str) -> Apply:
    return lambda _, value: configure(**{name: convert(value)})


def _compiler_switch(name: str) -> Apply:
    return lambda _, value: set_compiler_switch(name, _is_on(value))


def _is_on(value: str) -> bool:
    return value.lower() in ("enable", "true", "1")


def _debug_files(values: Values, _: str) -> None:
    level, graphs = int(values.get("ACL_OP_DEBUG_LEVEL", "0")), None
    if level:
        path = compiler_files.folder(Path(values.get("ACL_DEBUG_DIR", ".")) / "kernel_meta")
        graphs = GraphFolder(path, 3 if level in (2, 4) else 2)
    set_for_process(debug_graphs=graphs)
    _cache(values, "")


def _cache(values: Values, value: str) -> None:
    if not values.keys() & {"ACL_OP_COMPILER_CACHE_MODE", "ACL_OP_COMPILER_CACHE_DIR"}:
        return  # Leave JAX's cache as the user configured it, until a cache option is set.
    mode = values.get("ACL_OP_COMPILER_CACHE_MODE", "enable")
    active = mode != "disable" and values.get("ACL_OP_DEBUG_LEVEL", "0") in ("0", "3")
    parent = values.get("ACL_OP_COMPILER_CACHE_DIR", "~/atc_data")
    compiler_files.use_cache(parent if active else None, refresh=value == "force")


def _matmul_layout(values: Values, value: str) -> None:
    if value in ("enable", "disable"):
        RUNTIME.matmul_nd = value == "enable"


def _tuning(values: Values, _: str) -> None:
    if _is_on(values.get("autotune", "")) and "autotunegraphdumppath" in values:
        compiler_files.set_aoe(values["autotunegraphdumppath"])


def _dump_switch(values: Values, value: str) -> None:
    if _is_on(value):
        dump.init_dump()
    else:
        dump.finalize_dump()


_NO_OTHER_KERNEL = "Each operator has one modelled kernel, so there is none to choose"
_NO_COMPILER = "It tunes the vendor's compiler, which is not modelled"

OPTIONS = {
    "ACL_PRECISION_MODE": Option(
        "Sets `precision_mode`", _setting("precision_mode"), tuple(map(str, EAGER_PRECISION_MODES))
    ),
    "ACL_AICORE_NUM": Option("torch_npu ignores it too", choices=tuple(map(str, range(1, 33)))),
    "ACL_OP_SELECT_IMPL_MODE": Option(
        "Sets `impl_mode`",
        _setting("impl_mode"),
        ("high_precision", "high_performance"),
        deprecated=True,
    ),
    "ACL_OPTYPELIST_FOR_IMPLMODE": Option(
        "Sets `optypelist_for_implmode`", _setting("optypelist_for_implmode"), deprecated=True
    ),
    "ACL_OP_DEBUG_LEVEL": Option(
        "From 1, writes each operator's jaxpr and StableHLO; 2 and 4 add optimised HLO",
        _debug_files,
        tuple("01234"),
    ),
    "ACL_DEBUG_DIR": Option("Those files go to its `kernel_meta`", _debug_files),
    "ACL_OP_COMPILER_CACHE_MODE": Option(
        "Switches JAX's persistent cache; `force` first empties it",
        _cache,
        ("enable", "disable", "force"),
    ),
    "ACL_OP_COMPILER_CACHE_DIR": Option("That cache is its `kernel_cache`", _cache),
    "MM_BMM_ND_ENABLE": Option("As `set_mm_bmm_format_nd`", _matmul_layout),
    "ACL_OP_DEBUG_OPTION": Option(
        "`oom` makes an index out of range an IndexError, in tensors and traced code too",
        lambda _, value: set_for_process(check_indices="oom" in value.replace(",", " ").split()),
    ),
    "ALLOW_MATMUL_HF32": Option("Sets `matmul_allow_hf32`", _setting("matmul_allow_hf32", _is_on)),
    "ALLOW_CONV_HF32": Option("Sets `conv_allow_hf32`", _setting("conv_allow_hf32", _is_on)),
    "ALLOW_INTERNAL_FORMAT": Option(
        "As `config.allow_internal_format`", _compiler_switch("allow_internal_format")
    ),
    "CUBE_MATH_TYPE": Option(
        "Sets `cube_math_type`", _setting("cube_math_type", lambda value: value or None)
    ),
    "STRONG_CONSISTENCY": Option(
        "Forces cube order", lambda _, value: set_for_process(deterministic=_is_on(value))
    ),
    "jitCompile": Option("As `set_compile_mode`", _compiler_switch("jit_compile")),
    "jitCompileInit": Option("As `set_compile_mode`", _compiler_switch("jit_compile")),
    "autotune": Option("With the next key, as `set_aoe`", _tuning),
    "autotunegraphdumppath": Option("The folder for `autotune`", _tuning),
    "mdldumpswitch": Option("As `init_dump` or `finalize_dump`", _dump_switch),
    "mdldumpconfigpath": Option("As `set_dump`", lambda _, value: dump.set_dump(value)),
    "NPU_FUZZY_COMPILE_BLACKLIST": Option(_NO_COMPILER),
    "FORCE_ACLNN_OP_LIST": Option(_NO_OTHER_KERNEL),
    "TORCH_NPU_USE_COMPATIBLE_IMPL": Option(
        "As `use_compatible_impl`", lambda _, value: use_compatible_impl(_is_on(value))
    ),
    "bmmv2_enable": Option("BatchMatMul and its V2 share one row of the operator table"),
    "OP_HOOK_ENABLE": Option("It calls Python hooks, and changes no number"),
}

stored: Values = {}
observers.subscribe(observers.Reset, lambda _: stored.clear())


def set_option(option: dict[str, Any]) -> None:
    """Set torch_npu's options from the dict `option`. The manual's API table describes each key.

    As in torch_npu, values become strings in the caller's dict, every value is checked first, and
    keys then apply in sorted order, so those before an unknown key stay set.

    >>> ne.npu.set_option({"ACL_PRECISION_MODE": "allow_fp32_to_fp16"})
    >>> ne.matmul([[1.0001, 0.0]], [[1.0], [0.0]]).item()
    1.0
    """
    if not isinstance(option, dict):
        raise invalid_type("npu option must be a dict.")
    for key, value in option.items():
        option[key] = text = str(value)
        known = OPTIONS.get(key)
        if known and known.choices and text not in known.choices:
            raise invalid_value(f"value of {key} should be in {list(known.choices)} but got {text}")
        if known and known.deprecated:
            warnings.warn(
                f"{key} is deprecated in torch_npu. op_precision_mode replaces it.", stacklevel=2
            )

    for key in sorted(option, key=str):
        if key not in OPTIONS:
            raise invalid_parameter(f"invalid npu option name:{key}{suggestion(str(key), OPTIONS)}")
        if apply := OPTIONS[key].apply:
            apply(stored | {key: option[key]}, option[key])
        stored[key] = option[key]
