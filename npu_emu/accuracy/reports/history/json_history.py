"""A run's history as JSON: the value of a report's key "history", which has its own version."""

from typing import Any

from npu_emu.accuracy.against.record import RunComparison
from npu_emu.accuracy.files.storing import json_number
from npu_emu.accuracy.memory.profile import MemoryProfile
from npu_emu.accuracy.reports.history.entries import Headroom, History, Raiser, Scale, UsedSettings

VERSION = 1


def stored(history: History) -> dict[str, object]:
    """`history` in the types of strict JSON."""
    return {
        "settings": [used._asdict() for used in history.settings],
        "scales": [
            x._asdict() | {"scale": json_number(x.scale), "raiser": x.raiser and x.raiser._asdict()}
            for x in history.scales
        ],
        "headrooms": [entry._asdict() for entry in history.headrooms],
        "memory": [profile.to_json() for profile in history.memory],
        "parting": history.parting and history.parting.to_json(),
        "dry": history.is_dry,
    }


def restored(fields: dict[str, Any]) -> History:
    """The history for which `stored` gave `fields`."""

    def settings(x: dict[str, Any]) -> UsedSettings:
        return UsedSettings(str(x["chip"]), dict(x["values"]), tuple(x["changed"]), int(x["step"]))

    def scale(x: dict[str, Any]) -> Scale:
        step, steps, skipped = (int(x[key]) for key in ("step", "steps", "skipped"))
        raiser = x["raiser"] and Raiser(**x["raiser"])
        return Scale(step, steps, float(x["scale"]), skipped, x["scaler"], x["rank"], raiser)

    def headroom(x: dict[str, Any]) -> Headroom:
        return Headroom(int(x["step"]), int(x["steps"]), float(x["bits"]), x["name"], x["rank"])

    return History(
        tuple(map(settings, fields["settings"])),
        tuple(map(scale, fields["scales"])),
        tuple(map(headroom, fields["headrooms"])),
        tuple(map(MemoryProfile.from_json, fields["memory"])),
        fields["parting"] and RunComparison.from_json(fields["parting"]),
        bool(fields["dry"]),
    )
