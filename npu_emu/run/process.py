"""Starting the script's process, and applying the command's options inside it and its children."""

import json
import os
import secrets
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from npu_emu.accuracy.files.storing import check_writable, is_stream
from npu_emu.run import deaths, endings, launchers
from npu_emu.run.against.sides import Side
from npu_emu.run.progress import status
from npu_emu.run.reporter import Reporter, Reporting
from npu_emu.run.roster import VARIABLE, Roster
from npu_emu.state import dry, observers
from npu_emu.state.rank import OWNER, Rank, current_rank, resign
from npu_emu.state.store import configure, settings

_STARTUP = Path(__file__).with_name("startup")


def plan_reports(
    path: Path | None, reference: bool, waive: Sequence[str], fail_on_verdict: bool
) -> Reporting:
    """Gather what each process of the run must report. An unwritable `path` is refused."""
    pattern = path
    if path:
        try:
            check_writable(path)
        except OSError as error:
            raise ValueError(f"The report cannot be written to {path}: {error.strerror}.") from None
        if is_stream(path):  # Children's reports are named after `path`, unless it is a stream.
            pattern = Path(f"npu-emu-report{path.suffix or '.json'}")
    return Reporting(
        path=str(path.absolute()) if path else None,
        childrens_path=str(pattern.absolute()) if pattern else None,
        reference=reference,
        waive=waive,
        fail_on_verdict=fail_on_verdict,
    )


def checked(
    words: Sequence[str], changes: Mapping[str, object], ranks: int | None
) -> tuple[Sequence[str], Sequence[str], launchers.Launcher | None]:
    """Refuse bad arguments of `start`. Return Python's switches, the rest, and any launcher."""
    with settings(**changes):
        pass
    switches, words = launchers.without_python(words)
    launcher = launchers.named_by(words) if ranks is None else launchers.standalone(ranks, words)
    if launcher:
        launcher.check_installed()
    return switches, words, launcher


def start(
    words: Sequence[str],
    changes: Mapping[str, object],
    reporting: Reporting | None,
    ranks: int | None = None,
) -> NoReturn:
    """Become `python *words`, so that the exit status and signals are the script's own.

    A launcher, which `words` name or which `ranks` asks for, runs in this very process instead.
    """
    switches, words, launcher = checked(words, changes, ranks)
    status.show()
    if launcher and (lost := [x for x in switches if x != "-u"]):  # Ranks are unbuffered anyway.
        warnings.warn(f"{launcher.name} does not give its ranks Python's {lost[0]}.", stacklevel=2)
    request = _request(changes, reporting, needs_roster=bool(reporting or launcher))
    path = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
    variables = {VARIABLE: json.dumps(request), "PYTHONPATH": path}
    if launcher:
        # Not at the top: a module that is run with `-m` must not have been imported before.
        from npu_emu.run.script import conclude

        resign()  # A cluster may describe a node by the variables that describe a rank.
        os.environ.pop(OWNER, None)
        os.environ.update(variables)
        join()
        conclude(launcher.run)
    if reporting and (words[0] == "-m" or os.path.exists(words[0])):
        words = ["-m", "npu_emu.run.script", *words]
    os.execve(sys.executable, [sys.executable, *switches, *words], os.environ | variables)


def _request(
    changes: Mapping[str, object], reporting: Reporting | None, needs_roster: bool
) -> dict[str, object]:
    """What every process of the run is told. A rank of an outer run adds to that run's request."""
    outer = json.loads(os.environ.get(VARIABLE, "{}")) if current_rank() else {}
    folder = os.path.join(tempfile.gettempdir(), f"npu-emu-{secrets.token_hex(8)}")
    own = {
        "reporting": reporting and reporting._asdict(),
        "roster": Roster(folder, os.getpid())._asdict() if needs_roster else None,
    }
    changes = {**outer.get("settings", {}), **changes}
    return (outer if outer and not needs_roster else own) | {"settings": changes}


def join() -> None:
    """Apply the options of `npu-emu run` to this process, which has just imported `npu_emu`."""
    request, roster = json.loads(os.environ[VARIABLE]), Roster.of_run()
    configure(**request["settings"])
    status.join()
    if side := Side.of_run():
        side.join()
    if roster and request["reporting"]:
        dry.switch(request["reporting"]["is_dry"])
        endings.watch(lambda: Reporter(Reporting(**request["reporting"]), roster))

    def on_rank(rank: Rank) -> None:
        launchers.share_machine(rank)
        if roster and roster.main != os.getpid():
            member = roster.enrol(rank)
            deaths.leave_last_words(member)
            observers.publish(member)

    observers.subscribe(Rank, on_rank)
    if rank := current_rank():
        on_rank(rank)
