"""The books of one device, and a profile's text and JSON."""

import dataclasses
import json

from npu_emu.accuracy.memory.books import MOST_SAMPLES, Books
from npu_emu.accuracy.memory.profile import Kind, MemoryProfile, Part, Place, Shortage
from npu_emu.accuracy.memory.text import describe

GIB = 1 << 30
OTHER = (Kind.OTHER, "")
PLACE = Place(1, "backward", "head", "/code/train.py:7")
PARTS = (
    Part(Kind.OPTIMISER, "", 6 * GIB),
    Part(Kind.ACTIVATIONS, "layers.0.mlp", GIB),
    Part(Kind.ACTIVATIONS, "layers.11.mlp", GIB),
)
FITTING = MemoryProfile(0, None, 10 * GIB, 8 * GIB, 9 * GIB, PLACE, PARTS)


def short_of(requested, went_on=False):
    shortage = Shortage(PLACE, requested, 9 * GIB, 10 * GIB, PARTS, went_on)
    return dataclasses.replace(FITTING, out_of_memory=shortage)


def test_a_long_timeline_is_bounded_and_keeps_its_spikes():
    books, spikes = Books({}, 0), {777: 5000, 12_345: 9000, 29_999: 7000}
    for time in range(1, 30_001):
        books.add(1, spikes.get(time, 1 + time % 7), OTHER, Place(time // 100))
        books.remove(1)
    timeline = books.profile(0, None).timeline
    assert MOST_SAMPLES // 2 <= len(timeline) <= MOST_SAMPLES
    assert {x.time: x.allocated for x in timeline if x.allocated > 7} == spikes
    assert all(x.step == x.time // 100 for x in timeline)


def test_a_label_reaches_back_to_the_birth_of_its_block_and_no_further():
    books = Books({}, 0)
    books.add(1, 100, OTHER, Place())
    books.remove(1)
    books.add(1, 30, OTHER, Place())
    books.add(2, 5, OTHER, Place())
    books.relabel(1, Kind.WEIGHTS, frozenset())
    profile = books.profile(0, None)
    assert profile.kinds == {"other": 100}
    expected = [{}, {"other": 100}, {"weights": 30}, {"weights": 30, "other": 5}]
    assert [x.sizes for x in profile.timeline] == expected


def test_json_keeps_everything():
    books = Books({7: 512}, 2048)
    books.add(1, 1024, (Kind.ACTIVATIONS, "a.b"), PLACE)
    books.run_out(4096, 3000, PLACE, went_on=False)
    for profile in (books.profile(1, 3), FITTING):
        assert MemoryProfile.from_json(json.loads(json.dumps(profile.to_json()))) == profile


def test_the_text_answers_first_and_joins_layers():
    lines = [" ".join(line.split()) for line in repr(FITTING).splitlines()]
    assert lines[:-1] == [
        "Memory of npu:0. Fits: the peak is 8.00 GiB (9.00 GiB reserved) of 10.00 GiB.",
        "The peak came in the backward pass of step 1, in head, at train.py:7:",
        "optimiser state 6.00 GiB 75%",
        "activations 2.00 GiB 25%",
        "layers.*.mlp 2.00 GiB 25%",
    ]
    assert "workspaces" in lines[-1]


def test_advice_follows_the_cause():
    text = repr(short_of(3 * GIB))
    assert "Does not fit" in text.splitlines()[0]
    assert "11.00 GiB" in text
    assert text.index("For the optimiser state") < text.index("For the activations")
    assert "expandable_segments" not in text
    assert "expandable_segments" in repr(short_of(3 * GIB // 2))
    assert "make that tensor smaller" in repr(short_of(30 * GIB))


def test_ranks_that_are_alike_are_given_once_and_the_worst_first():
    ranks = [dataclasses.replace(FITTING, rank=n, device=n) for n in range(3)]
    ranks.append(dataclasses.replace(short_of(3 * GIB), rank=3, device=3))
    heads = [line.partition(".")[0] for line in describe(ranks) if line.startswith("Memory of")]
    assert heads == ["Memory of rank 3, npu:3", "Memory of each of ranks 0 to 2"]


def test_the_shortage_that_ends_a_run_takes_the_place_of_one_that_was_caught():
    books = Books({}, 0)
    for size in (800, 400):
        books.run_out(size, 300, PLACE, went_on=False)
    books.add(1, 200, OTHER, PLACE)
    caught = books.profile(0, None)
    assert caught.out_of_memory.requested == 800
    assert "caught the error" in repr(caught)
    books.run_out(150, 300, PLACE, went_on=False)
    fatal = books.profile(0, None).out_of_memory
    assert (fatal.requested, fatal.allocated, fatal.was_caught) == (150, 200, False)
