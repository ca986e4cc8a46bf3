"""`ne.runtime` and `ne.device_context`: MindSpore's newer names for `set_context`'s keys."""

from collections.abc import Callable
from types import SimpleNamespace

from npu_emu.context import values as v
from npu_emu.context.api import set_context, stored
from npu_emu.context.keys import ALL_KEYS, CONFIGS
from npu_emu.npu.devices import device_count, is_available
from npu_emu.state.store import configure


def _setter(key: str) -> Callable[[object], None]:
    config = next((name for name, (_, keys) in CONFIGS.items() if key in keys), None)

    def set_value(value: object) -> None:
        set_context(**({config: {key: value}} if config else {key: value}))

    set_value.__doc__ = f"Set `{key}`, as `set_context` does. {ALL_KEYS[key].note}."
    return set_value


def _setters(*same: str, **renamed: str) -> dict[str, Callable[[object], None]]:
    """`set_context` setters by function name: each key in `same`, and name=key in `renamed`."""
    return {name: _setter(key) for name, key in ({key: key for key in same} | renamed).items()}


def set_memory(
    init_size: str = "2GB",
    increase_size: str = "2GB",
    max_size: str = "1024GB",
    optimize_level: str = "O0",
    huge_page_reserve_size: str = "0GB",
) -> None:
    """Cap each device's memory at `max_size`. The other arguments are only checked and stored.

    >>> ne.runtime.set_memory(max_size="2GB"); ne.npu.mem_get_info()[1] >> 30
    2
    """
    v.gigabytes()("init_size", init_size)
    v.text("huge_page_reserve_size", huge_page_reserve_size)
    set_context(
        max_device_memory=max_size,
        mempool_block_size=increase_size,
        memory_optimize_level=optimize_level,
    )
    stored.update(init_size=init_size, huge_page_reserve_size=huge_page_reserve_size)


def launch_blocking() -> None:
    """Make each operator return only when it is done.

    >>> ne.runtime.launch_blocking(); ne.exp(1.0).is_ready()
    True
    """
    set_context(pynative_synchronize=True)


def _cube_math_type(value: int) -> None:
    """Set `cube_math_type`, which chooses the precision of eager matmul, to `value` (0 to 4)."""
    configure(cube_math_type=v.int_in_range(0, 4)("cube_math_type", value))


def _aoe_job_type(config: str) -> None:
    """Choose whether the vendor's tuner, AOE, gets subgraphs (`config` "1") or operators ("2")."""
    set_context(aoe_config={"job_type": config})


def _aclinit_config(config: dict[str, object]) -> None:
    """Store the runtime's start-up options, which govern exception dumps and error messages."""
    stored["aclinit_config"] = v.of_type(dict)("aclinit_config", config)


runtime = SimpleNamespace(
    set_memory=set_memory,
    launch_blocking=launch_blocking,
    **_setters(dispatch_threads_num="inter_op_parallel_num"),
)

device_context = SimpleNamespace(
    ascend=SimpleNamespace(
        is_available=is_available,
        device_count=device_count,
        op_precision=SimpleNamespace(
            cube_math_type=_cube_math_type,
            **_setters(
                "precision_mode", "op_precision_mode", "matmul_allow_hf32", "conv_allow_hf32"
            ),
        ),
        op_tuning=SimpleNamespace(
            aoe_job_type=_aoe_job_type, **_setters("aoe_tune_mode", op_compile="jit_compile")
        ),
        op_debug=SimpleNamespace(
            aclinit_config=_aclinit_config,
            **_setters(execute_timeout="op_timeout", debug_option="op_debug_option"),
        ),
    ),
    gpu=SimpleNamespace(
        op_precision=SimpleNamespace(**_setters("matmul_allow_tf32", "conv_allow_tf32")),
        op_tuning=SimpleNamespace(
            **_setters("conv_fprop_algo", "conv_dgrad_algo", "conv_wgrad_algo")
        ),
    ),
    cpu=SimpleNamespace(op_tuning=SimpleNamespace(**_setters(threads_num="runtime_num_threads"))),
)
