"""Merging the reports of ranks. One process plays each rank in turn."""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest

import npu_emu as ne
from npu_emu.accuracy.diff.divergence import diff
from npu_emu.dispatch.observing.messages import RanksMet
from npu_emu.npu.debugging.dump import Dump
from npu_emu.npu.debugging.dump_config import read_dump_config
from npu_emu.state import observers
from npu_emu.state.rank import Rank, become, resign


def play(number, count, script, reference=False):
    """A rank's report. In `script`, "@g" meets in group g, "x" runs node x, and "x!" overflows."""
    resign()
    numbers = {}
    with ne.record(reference=reference) as report:
        become(Rank(number, count))
        for word in script.split():
            if word.startswith("@"):
                counter = numbers.setdefault(word, itertools.count())
                observers.publish(RanksMet(word, next(counter), number))
                continue
            with ne.node(word.rstrip("!")):
                ne.exp(np.float16(20 if word.endswith("!") else 1))
    resign()
    return report


def merged(*scripts, **options):
    return ne.Report.merge(*(play(i, len(scripts), x, **options) for i, x in enumerate(scripts)))


def who(row):
    return row.rank, row.name.partition("/")[0]


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(
    ("scripts", "first"),
    [
        (["@w late!", "a a a planted! @w late!"], (1, "planted")),
        (["a @w sum!", "a a a @w sum!"], (0, "sum")),
        (["a a a! @w", "b! @w"], (1, "b")),  # Neither causes the other: the one that came sooner.
        # Through a chain of subgroups, from a rank that has been in more collectives.
        (["@q effect!", "@p @q", "@s @s @s cause! @p", "@s @s @s"], (2, "cause")),
        # A merged row stands where its first run did.
        (["a @w a @w a! @w a!", "b @w b! @w b! @w b!"], (1, "b")),
        (["a @w " * 200 + "a!", "a @w " * 199 + "b! @w"], (1, "b")),
        (["@p @q a!", "b! @q @p"], (1, "b")),  # Calls that do not block may cross.
        (["@ab @ca", "@bc @ab effect!", "@s @s @s cause! @ca @bc", "@s @s @s"], (2, "cause")),
    ],
)
def test_the_first_overflow_is_the_cause(scripts, first, reference):
    assert who(merged(*scripts, reference=reference).first_overflow) == first


@pytest.mark.parametrize("seed", range(3))
def test_no_row_precedes_a_row_that_could_have_caused_it(seed):
    choose, scripts, known = random.Random(seed), [""] * 4, [set() for _ in range(4)]
    causes = {}
    for number in range(60):
        if choose.random() < 0.5:
            group = sorted(choose.sample(range(4), choose.choice([2, 2, 3])))
            shared = set().union(*(known[rank] for rank in group))
            for rank in group:
                scripts[rank] += f" @{''.join(map(str, group))}"
                known[rank] = set(shared)
        else:
            rank, name = choose.randrange(4), f"n{number}"
            scripts[rank] += f" {name}"
            causes[name] = set(known[rank])
            known[rank].add(name)
    order = [who(row)[1] for row in merged(*scripts).ops]
    assert sorted(order) == sorted(causes)
    assert all(causes[name] <= set(order[:place]) for place, name in enumerate(order))


def test_files_merge_in_any_order_and_in_stages():
    for rank, script in enumerate(["@w @q effect!", "@w @p @q", "@w cause! @p"]):
        play(rank, 3, script).save(f"{rank}.json")
    whole = ne.Report.merge("0.json", "1.json", "2.json")
    assert list(map(who, whole.ops)) == [(2, "cause"), (0, "effect")]
    ne.Report.merge("2.json", "0.json").save("some.json")
    assert ne.Report.merge("some.json", "1.json", "0.json").ops == whole.ops
    whole.save("whole.json")
    assert ne.Report.load("whole.json").ops == whole.ops
    assert "First overflow: cause (Exp) on rank 2: overflow" in repr(whole)
    assert "[rank 0] effect" in whole._repr_html_()


def test_a_missing_rank_fails_a_merged_report():
    ours = play(0, 3, "a @w")
    assert ours.passed
    report = ne.Report.merge(ours)
    assert [(x.rank, x.verdict) for x in report.failures] == [(1, "incomplete"), (2, "incomplete")]
    assert repr(report).startswith("FAILED")
    assert "rank 2: it did not finish" in repr(report)


def test_two_launches_keep_their_rows_apart():
    scripts = [(0, "@w @w a!"), (1, "@w @w b"), (1, "c! @w"), (0, "@w d")]
    report = ne.Report.merge(*(play(rank, 2, script) for rank, script in scripts))
    assert list(map(who, report.ops)) == [(0, "a"), (1, "b"), (1, "c"), (0, "d")]


def test_only_a_report_with_ranks_needs_the_version_for_them():
    with ne.record() as plain:
        ne.exp(1.0)
    assert plain.ops[0].rank is None
    plain.save("plain.json")
    play(0, 1, "a " + "@w " * 500).save("rank.json")
    old, new = (json.loads(Path(name).read_text()) for name in ("plain.json", "rank.json"))
    assert (old["version"], new["version"]) == (1, 5)
    assert not {"rank", "moment", "part"} & set(old["ops"][0])
    assert new["ranks"][0]["meetings"] == [["@w", 0, 500]]
    new["ops"][0]["moment"] = [501, 0]
    Path("rank.json").write_text(json.dumps(new))
    with pytest.raises(ValueError, match="damaged"):
        ne.Report.load("rank.json")


def test_diff_pairs_each_rank_with_itself():
    merged("a a @w a", "a a @w a", reference=True).save("golden.json")
    merged("a a @w a!", "a a! @w a", reference=True).save("target.json")
    first = diff(Path("target.json"), Path("golden.json")).first
    assert first.name == "rank1.NPU.a_Exp.1.forward.output.0"


def test_ranks_dump_to_folders_of_their_own():
    config = {"dump": {"dump_path": "acl", "dump_op_switch": "on"}}
    Path("acl").mkdir()
    Path("acl.json").write_text(json.dumps(config))
    files = []
    for number in (1, 1, 0):
        resign()
        become(Rank(number, 2))
        ne.npu.init_dump()
        ne.npu.set_dump("acl.json")
        with ne.msprobe_dump("dump") as file:
            ne.exp(1.0)
        ne.npu.finalize_dump()
        files.append(file.parent.as_posix())
    assert files == ["dump/step0/rank1", "dump/step1/rank1", "dump/step0/rank0"]
    assert len({x.parts[1] for x in Path("acl").glob("*/0/*.npz")}) == 3


def test_dumps_that_begin_together_never_share_a_folder():
    Path("acl.json").write_text(json.dumps({"dump": {"dump_path": ".", "dump_op_switch": "on"}}))
    dumps = [Dump(read_dump_config(Path("acl.json"))) for _ in range(3)]
    assert len({dump._folder for dump in dumps}) == 3
