"""The report and the exit status of `npu-emu run`, however its processes end."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import npu_emu as ne
from npu_emu.cli import main

# Starting a process takes seconds, so each quick test shows several things.
PRELUDE = """
import multiprocessing, os, signal, sys, threading, time
import numpy as np, npu_emu as ne

def step(name, x=20):
    with ne.node(name):
        ne.exp(np.float16(x)).item()

def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.05)
"""


def run(script, *flags, **streams):
    Path("script.py").write_text(PRELUDE + textwrap.dedent(script))
    command = [sys.executable, "-m", "npu_emu", "run", "--chip", "910A", *flags, "script.py"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run(command, text=True, timeout=300, **streams)


def names(path):
    return [row.name.partition("/")[0] for row in ne.Report.load(path).ops]


def test_forked_children_report_their_own_rows_and_fail_the_run():
    script = """
        context = multiprocessing.get_context("fork")
        child = context.Process(target=step, args=("process", 1))
        child.start()
        child.join()
        with context.Pool(2) as pool:  # Its workers are terminated.
            pool.apply(step, ("pool",))
        idle = context.Process(target=time.sleep, args=(200,))
        idle.start()
        idle.terminate()
        idle.join()
        print(child.exitcode, idle.exitcode)
    """
    done = run(script, "--report", "r.json", "--fail-on-verdict")
    assert (done.returncode, done.stdout) == (1, "0 -15\n"), done.stderr
    assert sorted(map(names, Path().glob("r*.json"))) == [[], ["pool"], ["process"]]
    assert "PASSED in 1 of the child" in done.stderr
    assert "FAILED in 1 of the child" in done.stderr


def test_a_signal_keeps_its_status_and_the_scripts_handler():
    script = """
        def clean_up(number, frame):
            step("handler")
            signal.signal(number, earlier)
            os.kill(os.getpid(), number)

        step("before", 1)
        if not os.fork():  # It has run nothing, so it has no report.
            os._exit(0)
        os.wait()
        earlier = signal.signal(signal.SIGTERM, clean_up)
        print(earlier is signal.getsignal(signal.SIGHUP) is signal.SIG_DFL, flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
        print("It went on.", flush=True)
    """
    done = run(script, "--report", "r.json")
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "True\n"), done.stderr
    assert list(map(names, Path().glob("r*.json"))) == [["before", "handler"]]
    assert "FAILED" in done.stderr


def test_a_full_disk_keeps_the_verdict():
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        step("sound", 1)
        left_open = open("log", "w")
        left_open.write("kept")
    """
    done = run(script, "--report", "r.json")
    assert done.returncode == 1
    assert "PASSED" in done.stderr
    assert "was not written: [Errno 27] File too large" in done.stderr
    assert "Traceback" not in done.stderr
    assert (sorted(os.listdir()), Path("log").read_text()) == (["log", "script.py"], "kept")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--report none/r.json", "No such file"),
        ("--report .", "Is a directory"),
        ("--report /proc/r.json", "cannot be written"),  # Not even by root.
        ("--waive head", "give --report or --fail-on-verdict"),
    ],
)
def test_a_run_that_could_not_report_is_refused(flags, message, capsys, monkeypatch):
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("The script was started."))
    assert main(["run", *flags.split(), "script.py"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_kill_loses_little():
    script = """
        step("early")
        wait_for("r.json")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run(script, "--report", "r.json").returncode == -signal.SIGKILL
    assert ne.Report.load("r.json").first_overflow.name.startswith("early")


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending",
    [
        # The second call waits in C for ever, and no handler of Python's can run.
        """
        import ctypes
        mutex = ctypes.create_string_buffer(64)
        ctypes.CDLL(None).pthread_mutex_lock(mutex)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGHUP)).start()
        ctypes.CDLL(None).pthread_mutex_lock(mutex)
        """,
        # The signal interrupts a line that holds a lock which the writer needs.
        """
        lock, read = threading.Lock(), ne.Report.ops.fget
        def read_with_lock(report):
            with lock:
                return read(report)
        ne.Report.ops = property(read_with_lock)
        with lock:
            os.kill(os.getpid(), signal.SIGHUP)
        """,
    ],
    ids=["in compiled code", "under a lock"],
)
def test_a_signal_ends_a_process_that_cannot_answer(ending):
    done = run('step("stuck")' + textwrap.dedent(ending), "--report", "r.json")
    assert done.returncode == -signal.SIGHUP
    assert "First overflow: stuck" in done.stderr
    assert names("r.json") == ["stuck"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags", "status"),
    [
        ("step('a')", "--report r.json", 0),
        ("step('a'); sys.exit(0)", "--fail-on-verdict", 1),
        ("step('a'); raise SystemExit(3)", "--fail-on-verdict", 3),
        ("step('a'); os._exit(0)", "--fail-on-verdict", 1),
        ("step('a'); step('b')", "--fail-on-verdict --waive a --waive b", 0),
        ("step('a', 1); threading.Timer(0.5, step, 'b').start()", "--fail-on-verdict", 1),
        ("step('a'); raise KeyboardInterrupt", "--fail-on-verdict", -signal.SIGINT),
        ("", "--fail-on-verdict", 1),
        ("step('a')", "--fail-on-verdict -- -u", 1),
    ],
)
def test_the_exit_status(script, flags, status):
    done = run(script, *flags.split())
    assert done.returncode == status, done.stderr
    assert done.stderr.count("FAILED:") == ("--waive" not in flags)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_launcher_passes_and_a_stream_gets_one_report(method):
    script = f"""
        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                pool.apply(step, ("worker", 1))
            print("output")
    """
    with open("out", "w") as file:
        done = run(script, "--report", "/dev/stdout", "--fail-on-verdict", stdout=file)
    assert done.returncode == 0, done.stderr
    output, report = Path("out").read_text().splitlines()
    assert (output, json.loads(report)["ops"]) == ("output", [])
    assert list(map(names, Path().glob("npu-emu-report.*.json"))) == [["worker"]]


@pytest.mark.slow
def test_a_childs_lost_report_fails_the_run():
    script = """
        if not os.fork():
            os.mkdir(f"r.{os.getpid()}.json")
            step("child", 1)
            sys.exit()
        print(os.wait()[1])
    """
    done = run(script, "--report", "r.json")
    assert (done.returncode, done.stdout) == (1, "0\n")
    assert "no report in 1 of the child" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("target", ["app/__main__.py", "app", "-m app"])
def test_the_script_runs_as_under_python(target):
    Path("app").mkdir()
    Path("app/__main__.py").write_text(
        "import sys, threading\n"
        "print(sys.argv, sys.path[0], __file__, __package__, sorted(globals()))\n"
        "print(vars(sys.modules['__main__']) is globals(), threading.active_count())\n"
        "1 / 0\n"
    )
    ours, pythons = (
        subprocess.run([sys.executable, *words, *target.split(), "-x"], capture_output=True)
        for words in (["-m", "npu_emu", "run", "--report", "r.json"], [])
    )
    assert (ours.returncode, ours.stdout) == (pythons.returncode, pythons.stdout)
    assert ours.stderr.startswith(pythons.stderr)


@pytest.mark.slow
def test_a_script_that_becomes_another_keeps_its_verdict():
    Path("second.py").write_text(PRELUDE + 'step("second", 1)')
    script = 'step("first"); os.execv(sys.executable, [sys.executable, "second.py"])'
    assert run(script, "--report", "r.json", "--fail-on-verdict").returncode == 1
    assert sorted(map(names, Path().glob("r*.json"))) == [["first"], ["second"]]
