"""Every key of `set_context`: what it takes, its default, and what it does here."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from npu_emu.context import values as v
from npu_emu.npu.debugging import compiler_files
from npu_emu.npu.runtime import RUNTIME
from npu_emu.npu.switches import set_compiler_switch
from npu_emu.state.context import GraphFolder
from npu_emu.state.store import (
    configure,
    current_context,
    current_settings,
    process_overrides,
    set_for_process,
    set_for_thread,
)
from precision.chips import CPU, GPU
from precision.errors import choose
from precision.modes import PrecisionMode

Values = Mapping[
    str, Any
]  # Every key's value, and under "previous" the one that is being replaced.
_SWITCHES = ("matmul_allow_hf32", "conv_allow_hf32")


@dataclasses.dataclass(frozen=True)
class Key:
    """One key. `apply` gets every value, with the new one. Without it, a key is only stored."""

    check: v.Check
    default: Any
    note: str
    apply: Callable[[Values, Any], None] | None = None
    read: Callable[[], Any] | None = None  # For a key that other spellings can set too.


def _setting(check: v.Check, name: str) -> Key:
    return Key(
        check,
        None,
        f"Sets `{name}`",
        lambda _, value: configure(**{name: value}),
        lambda: getattr(current_settings(), name),
    )


def _option(check: v.Check, default: Any, note: str, field: str, on: Any = True) -> Key:
    return Key(
        check, default, note, lambda _, value: set_for_process(**{field: value == on or None})
    )


def _set_target(_: Values, target: str) -> None:
    if target == _target() == "GPU" and current_settings().hardware is not GPU:
        return  # A GPU that was chosen by name stays.
    changes: dict[str, Any] = {"reference_profile": None if target == "Ascend" else target.lower()}
    chip, _soc = process_overrides().get("chip", (None, None))
    if chip and chip.is_reference:  # There is no Ascend chip underneath to go back to.
        changes["chip"] = None
    if (target == "GPU") != (_target() == "GPU"):  # The GPU's TF32 switches are its own.
        held = tuple((name, process_overrides().get(name)) for name in _SWITCHES)
        changes |= dict.fromkeys(_SWITCHES) | dict(process_overrides().get("other_switches", ()))
        changes["other_switches"] = held
    set_for_process(**changes)


def _target() -> str:
    chip = current_settings().hardware
    return ("CPU" if chip is CPU else "GPU") if chip.is_reference else "Ascend"


def _set_device(_: Values, index: int) -> None:
    set_for_process(device=index)
    set_for_thread(device=None)


def _device_id(key: str, value: Any) -> int:
    return RUNTIME.checked_index(v.whole(0, 4095)(key, value), ValueError, "Invalid device_id")


def _set_memory(_: Values, size: str) -> None:
    RUNTIME.memory_cap = int(float(size[:-2]) * 2**30)


def _set_cache(values: Values, _: object) -> None:
    if values["enable_compile_cache"]:
        compiler_files.use_cache(values["compile_cache_path"])
    elif values["previous"] is True:
        compiler_files.use_cache(None)


def _save_graphs(values: Values, _: object) -> None:
    level = 2 if values["save_graphs"] is True else int(values["save_graphs"])
    path = compiler_files.folder(values["save_graphs_path"])
    set_for_process(saved_graphs=GraphFolder(path, level) if level else None)


def _tune(values: Values, _: object) -> None:
    if values["previous"] in ("online", "offline"):
        set_for_process(tuning_graphs=None)
    if values["aoe_tune_mode"]:
        job = values["aoe_config"].get("job_type") or "2"
        compiler_files.set_aoe(
            os.path.join(
                os.environ.get("TUNE_DUMP_PATH", "aoe_dump"),
                {"1": "subgraphs", "2": "operators"}[job],
            )
        )


def _jit_config(key: str, value: Any) -> Any:
    checked = v.mapping(
        {"jit_level": v.one_of("O0", "O1", "O2"), "infer_boost": v.one_of("on", "off")}
    )(key, value)
    if checked.get("infer_boost") == "on" and checked.get("jit_level", "O0") != "O0":
        raise ValueError("jit_config: infer_boost cannot be on with jit_level O1 or O2.")
    return checked


_GE_SETTINGS = {
    "ge.exec.precision_mode": "precision_mode",
    "ge.exec.precision_mode_v2": "precision_mode",
    "ge.exec.op_precision_mode": "op_precision_mode",
    "ge.exec.modify_mixlist": "modify_mixlist",
    "ge.customizeDtypes": "customize_dtypes",
    "ge.opSelectImplmode": "impl_mode",
    "ge.optypelistForImplmode": "optypelist_for_implmode",
}


def _ge_settings(scopes: Mapping[str, Mapping[str, str]]) -> dict[str, Any]:
    options = {**(scopes.get("global") or {}), **(scopes.get("session") or {})}
    if {"ge.exec.precision_mode", "ge.exec.precision_mode_v2"} <= options.keys():
        raise ValueError("ge_options may set precision_mode or precision_mode_v2, but not both.")
    changes: dict[str, Any] = {
        name: options[key] for key, name in _GE_SETTINGS.items() if key in options
    }
    if (text := options.get("ge.exec.allow_hf32")) is not None:
        changes |= dict.fromkeys(
            _SWITCHES, choose("ge.exec.allow_hf32", text, {"true": True, "false": False})
        )
    return changes


def _set_ge_options(values: Values, scopes: Mapping[str, Mapping[str, str]]) -> None:
    configure(**dict.fromkeys(_ge_settings(values["previous"] or {})) | _ge_settings(scopes or {}))


_MINDSPORE_MODES = (
    *(mode.value for mode in PrecisionMode if "hif8" not in mode),
    "allow_mix_precision_fp16",
)
_HOST = "It tunes the host's threads, timing or files, and changes no number"
_MEMORY = "It tunes MindSpore's own memory pool, which is not modelled"
_FRONT_END = "It governs how MindSpore compiles Python, which is not emulated"
_CUDNN = "It chooses a cuDNN algorithm, and the `gpu` profile models none"

KEYS = {
    "mode": Key(
        v.one_of(0, 1),
        1,
        "0 sets `execution` to graph",
        lambda _, mode: configure(execution=None if mode else "graph"),
        lambda: int(current_settings().execution == "eager"),
    ),
    "device_target": Key(
        v.one_of("Ascend", "GPU", "CPU"),
        None,
        "Chooses the chip or a reference profile",
        _set_target,
        _target,
    ),
    "device_id": Key(
        _device_id,
        0,
        "The process's default device",
        _set_device,
        lambda: current_context().run.device,
    ),
    "deterministic": _option(
        v.one_of("ON", "OFF"), "OFF", "`ON` forces cube order", "deterministic", on="ON"
    ),
    "max_device_memory": Key(
        v.gigabytes(), "1024GB", "Caps what a device can reserve", _set_memory
    ),
    "pynative_synchronize": _option(
        v.flag, False, "Each operator returns only when it is done", "launch_blocking"
    ),
    "enable_compile_cache": Key(v.flag, False, "Switches JAX's persistent cache", _set_cache),
    "compile_cache_path": Key(v.path, ".", "That cache is its `kernel_cache`", _set_cache),
    "aoe_tune_mode": Key(
        v.one_of("online", "offline", None),
        None,
        "As `set_aoe`, into `TUNE_DUMP_PATH` or `aoe_dump`",
        _tune,
    ),
    "aoe_config": Key(
        v.mapping({"job_type": v.one_of("1", "2")}),
        {"job_type": "2"},
        "Names that folder's `subgraphs` or `operators`",
        _tune,
    ),
    "save_graphs": Key(
        v.one_of(False, True, 2, 3),
        0,
        "Writes each operator's jaxpr (1), StableHLO (2 or True) and optimised HLO (3)",
        _save_graphs,
    ),
    "save_graphs_path": Key(v.path, ".", "The folder for those files", _save_graphs),
    "precompile_only": _option(
        v.flag, False, "Eager operators compile, and give only shapes and dtypes", "precompile_only"
    ),
    "debug_level": _option(
        v.one_of(0, 1), 0, "1 adds source lines to written graphs", "graph_source_lines", on=1
    ),
    "max_call_depth": Key(v.whole(1), 1000, _FRONT_END),
    "variable_memory_max_size": Key(v.gigabytes(most=31), None, _MEMORY),
    "mempool_block_size": Key(v.gigabytes(least=1), "1GB", _MEMORY),
    "memory_optimize_level": Key(v.one_of("O0", "O1"), "O0", _MEMORY),
    "memory_offload": Key(v.one_of("ON", "OFF"), "OFF", _MEMORY),
    "inter_op_parallel_num": Key(v.whole(), 0, _HOST),
    "runtime_num_threads": Key(v.whole(), 30, _HOST),
    "op_timeout": Key(v.whole(), 900, _HOST),
    "print_file_path": Key(v.file_to_write, None, _HOST),
    "env_config_path": Key(v.existing_file, None, _HOST),
    "disable_format_transform": Key(v.flag, False, "It chooses layouts on a GPU"),
    "jit_syntax_level": Key(v.one_of(0, 1, 2), 2, _FRONT_END),
    "jit_config": Key(
        _jit_config,
        None,
        "Its levels fuse kernels, and operators that are called one by one are never fused",
    ),
    "exec_order": Key(v.one_of("bfs", "dfs"), None, "It orders independent operators"),
    "reserve_class_name_in_scope": Key(v.flag, None, _FRONT_END),
    "check_bprop": Key(v.flag, None, _FRONT_END),
    "support_binary": Key(v.flag, False, _FRONT_END),
    "grad_for_scalar": Key(v.flag, None, _FRONT_END),
    "enable_reduce_precision": Key(v.flag, None, "What it changes is not established"),
}

ASCEND_KEYS = {
    "precision_mode": _setting(v.one_of(*_MINDSPORE_MODES), "precision_mode"),
    "matmul_allow_hf32": _setting(v.flag, "matmul_allow_hf32"),
    "conv_allow_hf32": _setting(v.flag, "conv_allow_hf32"),
    "op_precision_mode": dataclasses.replace(
        _setting(v.existing_file, "op_precision_mode"), read=None
    ),
    "ge_options": Key(
        v.mapping({"global": v.strings, "session": v.strings}),
        None,
        "Its precision options set ours; the rest are stored",
        _set_ge_options,
    ),
    "jit_compile": Key(
        v.flag,
        None,
        "As `set_compile_mode`",
        lambda _, value: set_compiler_switch("jit_compile", value),
    ),
    "op_debug_option": _option(
        v.one_of("oom", None), None, "As `ACL_OP_DEBUG_OPTION`", "check_indices", on="oom"
    ),
    "atomic_clean_policy": Key(v.one_of(0, 1), 1, _MEMORY),
    "host_scheduling_max_threshold": Key(v.whole(), 0, _HOST),
    "exception_dump": Key(
        v.one_of("0", "1", "2"), "2", "It dumps AI Core exceptions, which never happen here"
    ),
    "parallel_speed_up_json_path": Key(
        lambda key, value: value and v.path(key, value),
        None,
        "It tunes communication, which is not modelled",
    ),
    "hccl_watchdog": Key(v.flag, True, "It watches communication, which is not modelled"),
}

_ALGORITHMS = "normal performance fft fft_tiling winograd_nonfused"
_FORWARD = f"{_ALGORITHMS} implicit_gemm precomp_gemm gemm direct winograd"
_BACKWARD = f"{_ALGORITHMS} algo_0 algo_1"
GPU_KEYS = {
    "conv_fprop_algo": Key(v.one_of(*_FORWARD.split()), "normal", _CUDNN),
    "conv_dgrad_algo": Key(v.one_of(*_BACKWARD.split(), "winograd"), "normal", _CUDNN),
    "conv_wgrad_algo": Key(v.one_of(*_BACKWARD.split(), "algo_3"), "normal", _CUDNN),
    "conv_allow_tf32": _setting(v.flag, "conv_allow_hf32"),
    "matmul_allow_tf32": _setting(v.flag, "matmul_allow_hf32"),
}

# The two dicts of keys, and the target that each is for.
CONFIGS = {"ascend_config": ("Ascend", ASCEND_KEYS), "gpu_config": ("GPU", GPU_KEYS)}
ONLY_FOR = {"disable_format_transform": "GPU", "enable_reduce_precision": "Ascend"}
ALL_KEYS = KEYS | ASCEND_KEYS | GPU_KEYS
