"""MindSpore's `set_context`, `get_context`, `set_device` and `set_deterministic`."""

import warnings
from typing import Any

from npu_emu.context import values as v
from npu_emu.context.keys import ALL_KEYS, CONFIGS, KEYS, ONLY_FOR, Change
from npu_emu.state import observers
from precision.errors import suggestion

stored: dict[str, object] = {}  # The last value that each key was given.
observers.subscribe(observers.Reset, lambda _: stored.clear())


def set_context(**kwargs: object) -> None:
    """Set MindSpore's context keys, given as `kwargs`. The manual's API table describes each key.

    Keys that new MindSpore releases refuse are accepted, and a value may be changed again. Every
    value is checked before any is set. `device_target` applies first, and a key for another target
    is ignored with a warning.

    >>> ne.set_context(device_target="Ascend", ascend_config={"precision_mode": "force_fp16"})
    >>> ne.exp(12.0).item()
    inf
    """
    if kwargs.get("device_target") == "Davinci":
        warnings.warn("device_target='Davinci' is deprecated, and means 'Ascend'.", stacklevel=2)
        kwargs["device_target"] = "Ascend"

    changes: list[tuple[str, object, str | None]] = []
    for key, value in sorted(kwargs.items(), key=lambda item: item[0] != "device_target"):
        if key in CONFIGS:
            target, keys = CONFIGS[key]
            checked = v.mapping({name: entry.check for name, entry in keys.items()})(key, value)
            changes += [(name, item, target) for name, item in checked.items()]
        elif key in KEYS:
            changes.append((key, KEYS[key].check(key, value), ONLY_FOR.get(key)))
        else:
            raise _unknown(key)

    for key, value, only_for in changes:
        if only_for not in (None, current := get_context("device_target")):
            warnings.warn(f"{key} is for {only_for}, and is ignored on {current}.", stacklevel=2)
            continue
        if apply := ALL_KEYS[key].apply:
            defaults = {name: entry.default for name, entry in ALL_KEYS.items()}
            apply(Change(value, stored.get(key), defaults | stored | {key: value}))
        stored[key] = value


def get_context(attr_key: str) -> Any:
    """Return the value of the key `attr_key`, which may be inside `ascend_config` or `gpu_config`.

    >>> ne.get_context("device_target"), ne.get_context("precision_mode")
    ('Ascend', 'must_keep_origin_dtype')
    """
    if attr_key in CONFIGS:
        return {name: get_context(name) for name in CONFIGS[attr_key][1]}
    if attr_key not in ALL_KEYS:
        raise _unknown(attr_key)
    key = ALL_KEYS[attr_key]
    return key.read() if key.read else stored.get(attr_key, key.default)


def _unknown(key: str) -> ValueError:
    for config, (_, keys) in CONFIGS.items():
        if key in keys:
            return ValueError(f"{key} belongs inside {config}, as in {config}={{{key!r}: ...}}.")
    names = [*KEYS, *CONFIGS]
    return ValueError(
        f"Unknown context key {key!r}.{suggestion(str(key), names)} "
        f"Choose from: {', '.join(names)}."
    )


def set_device(device_target: str, device_id: int | None = None) -> None:
    """Choose what to emulate. `device_id`, if given, becomes the process's default device.

    `device_target` is "Ascend" for the chip, or "GPU" or "CPU" for their arithmetic, to compare.

    >>> ne.set_device("CPU"); ne.current_settings().chip
    'cpu'
    """
    index = {} if device_id is None else {"device_id": device_id}
    set_context(device_target=device_target, **index)


def set_deterministic(deterministic: bool) -> None:
    """If `deterministic`, sum in the Cube (matrix) unit's order, whatever `accumulate` is set to.

    >>> ne.configure(accumulate="host"); ne.set_deterministic(True)
    >>> ne.current_settings().accumulate
    'cube'
    """
    set_context(deterministic="ON" if v.flag("deterministic", deterministic) else "OFF")
