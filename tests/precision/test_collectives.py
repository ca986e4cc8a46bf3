"""The trees of ranks, and who chooses among them."""

import itertools
import warnings

import numpy as np
import pytest

import npu_emu as ne
from npu_emu.state.store import read_hccl_variables
from precision.collectives import combine, slices, tree_for, tree_of
from precision.formats import FLOAT16, FLOAT64, INT32
from precision.modes import CollectiveOrder
from tests.oracles import collectives as twin
from tests.oracles import normal, same_bits

ALL_REDUCE, REDUCE_SCATTER, REDUCE = "HcclAllReduce", "HcclReduceScatter", "HcclReduce"
RING, RHD = "level0:NA;level1:ring", "level0:NA;level1:H-D_R"


@pytest.fixture
def variables(monkeypatch):
    """`variables(deterministic=..., algo=...)` sets HCCL's variables, as a script would."""
    ne.current_settings()  # The first reading of the environment lasts for the process.

    def set_them(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"HCCL_{name.upper()}", value)
        read_hccl_variables()

    return set_them


def order_taken(collective=ALL_REDUCE, dtype=FLOAT16, reduction="sum", **settings):
    """The order, told by its tree on 7 ranks, where all four differ."""
    with ne.settings(**settings) as resolved:
        tree = tree_for(resolved, collective, 7, 0, dtype, reduction)
    (order,) = (x for x in CollectiveOrder if tree_of(x, collective, 7, 0) == tree)
    return order


@pytest.mark.parametrize(
    ("order", "collective", "ranks", "written"),
    [
        ("mesh", ALL_REDUCE, 4, "(((0+1)+2)+3)"),
        ("ring", ALL_REDUCE, 4, "(((2+3)+0)+1)"),
        ("strict", ALL_REDUCE, 8, "(((0+4)+(2+6))+((1+5)+(3+7)))"),
        ("strict", ALL_REDUCE, 3, "((0+2)+1)"),
        ("rhd", ALL_REDUCE, 5, "(((0+1)+2)+(3+4))"),
        ("rhd", REDUCE, 5, "(((0+1)+2)+(3+4))"),
        ("rhd", REDUCE_SCATTER, 5, "(((0+1)+3)+(2+4))"),
    ],
)
def test_the_trees_written_out(order, collective, ranks, written):
    tree = tree_of(CollectiveOrder(order), collective, ranks, owner=1)
    assert combine(list(map(str, range(ranks))), "({}+{})".format, tree) == written


@pytest.mark.parametrize("order", CollectiveOrder)
def test_the_trees_give_the_twins_bits_on_any_number_of_ranks(order):
    for ranks in range(1, 35):
        arrays = [normal(ranks, 16, dtype=np.float16, seed=rank) for rank in range(ranks)]
        totals = {
            ALL_REDUCE: twin.all_reduce(arrays, order),
            REDUCE_SCATTER: np.concatenate(twin.reduce_scatter(arrays, order)),
        }
        for (collective, total), owner in itertools.product(totals.items(), range(ranks)):
            tree = tree_of(order, collective, ranks, owner)
            same_bits(combine([x[owner] for x in arrays], np.add, tree), total[owner])


@pytest.mark.parametrize("order", CollectiveOrder)
def test_thousands_of_ranks_are_each_added_once(order):
    tree = tree_of(order, ALL_REDUCE, 3000, 7)
    assert combine([1 << rank for rank in range(3000)], int.__add__, tree) == 2**3000 - 1


@pytest.mark.parametrize(
    ("size", "lengths"), [(8, [2, 2, 2, 2]), (9, [3, 3, 3, 0]), (2, [1, 1, 0, 0]), (0, [0] * 4)]
)
def test_the_last_slices_are_the_short_ones(size, lengths):
    assert [x.stop - x.start for x in slices(size, 4)] == lengths
    assert [i for x in slices(size, 4) for i in range(size)[x]] == list(range(size))


@pytest.mark.parametrize(
    ("chip", "order"),
    [("910B", "mesh"), ("950", "mesh"), ("A3", "ring"), ("910A", "ring"), ("H100", "mesh")],
)
def test_the_default_follows_the_chip(chip, order):
    assert order_taken(chip=chip) == order
    with ne.settings(chip=chip) as resolved:
        assert resolved.collective_order == order


def test_an_unknown_order_is_refused():
    with pytest.raises(ValueError, match="collective order"):
        ne.configure(collective_order="tree")


@pytest.mark.parametrize(
    ("value", "order"), [("STRICT", "strict"), ("True", "mesh"), ("false", "mesh"), ("", "mesh")]
)
def test_determinism_in_any_case(variables, value, order):
    variables(deterministic=value)
    assert order_taken() == ne.current_settings().collective_order == order


def test_the_setting_outranks_strict_which_outranks_the_algorithm(variables):
    variables(algo=RING)
    assert order_taken() == "ring"
    variables(deterministic="strict")
    assert order_taken() == "strict"
    assert order_taken(collective_order="H-D_R") == "rhd"
    assert order_taken(chip="A100") == "mesh"


@pytest.mark.parametrize(
    ("call", "why", "order"),
    [
        ({"chip": "910A"}, "on 910A", "ring"),
        ({"chip": "310P"}, "on 310P", "ring"),
        ({"overflow": "saturation"}, "in saturation mode", "mesh"),
        ({"collective": REDUCE}, "for HcclReduce", "mesh"),
        ({"chip": "A3", "reduction": "prod"}, "for prod on A3", "ring"),
        ({"chip": "A3", "dtype": FLOAT64}, "for float64 on A3", "ring"),
    ],
)
def test_strict_has_conditions(variables, call, why, order):
    variables(deterministic="strict")
    with pytest.warns(UserWarning, match=f"strict is not supported {why}"):
        assert order_taken(**call) == order


def test_nothing_warns_where_no_bit_can_change(variables):
    variables(deterministic="strict")
    with warnings.catch_warnings(action="error"), ne.settings(chip="A3") as resolved:
        assert order_taken() == order_taken(REDUCE_SCATTER, chip="950") == "strict"
        assert order_taken(dtype=INT32) == order_taken(reduction="max") == "ring"
        assert tree_for(resolved, ALL_REDUCE, 2, 0, FLOAT16) == (1, 0)


@pytest.mark.parametrize(
    ("algo", "orders"),
    [
        (RING, ["ring"] * 3),
        (" Level0:NA; level1:h-d_r;level2:NHR; ", ["rhd"] * 3),
        ("level0:fullmesh;level1:NA", ["mesh"] * 3),
        (f"allreduce={RHD}/allgather=level0:NA;level1:NB", ["rhd", "mesh", "mesh"]),
        (f"reducescatter={RING}/reduce={RHD}", ["mesh", "ring", "rhd"]),
    ],
)
def test_the_syntaxes_of_the_algorithm(variables, algo, orders):
    variables(algo=algo)
    with warnings.catch_warnings(action="error"):
        assert list(map(order_taken, (ALL_REDUCE, REDUCE_SCATTER, REDUCE))) == orders


@pytest.mark.parametrize(
    ("algo", "chip", "message"),
    [("level0:NA;level1:NHR", "910B", "'nhr' is not modelled"), (RING, "950", "supported on 950")],
)
def test_an_algorithm_that_is_not_followed_warns(variables, algo, chip, message):
    variables(algo=algo)
    with pytest.warns(UserWarning, match=message):
        assert order_taken(chip=chip) == "mesh"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("deterministic", "yes"),
        *(("algo", x) for x in ("ring", "level1=ring", "level1:", f"sum={RING}", "allreduce=")),
        *(("algo", x) for x in (f"{RING};level1:NB", f"reduce={RING}/reduce={RHD}")),
    ],
)
def test_a_malformed_variable_stops_only_a_collective(variables, name, value):
    variables(**{name: value})
    assert ne.add(np.float16(1), 1) == 2
    assert order_taken(collective_order="ring") == "ring"
    with pytest.raises(ValueError, match=f"HCCL_{name.upper()}"):
        order_taken()


def test_explain_gives_the_order_and_its_evidence(variables):
    def cited():
        return {fact.key for fact in ne.explain("all_reduce", "float16").facts}

    assert {"collectives.mesh", "collectives.default", "collectives.unrepeatable"} < cited()
    ne.set_context(deterministic="ON")
    assert {"collectives.unrepeatable", "collectives.deterministic"} & cited() == {
        "collectives.deterministic"
    }
    variables(deterministic="strict")
    assert "collectives.strict" in cited()
    assert "strict order, as HCCL_DETERMINISTIC asks" in str(ne.explain("HcclReduceScatter"))
