"""`ne.sweep`: one program across chips and modes."""

import jax.numpy as jnp
import numpy as np
import pytest

import npu_emu as ne

A, B = np.float32([[1 + 2**-13, -1]]), np.float32([[1024], [1024]])  # Their product is 1/8.


def product(a, b, scale=1):
    return {"y": a @ b * scale}


def test_every_ascend_chip_by_default():
    rows = ne.sweep(product, A, B, scale=4).rows
    assert [row.chip for row in rows] == ["910A", "310P", "910B", "A3", "950"]
    # The first two multiply in float16, where the 2**-13 is lost.
    assert [row.result["y"].item() for row in rows] == [0, 0, 0.5, 0.5, 0.5]
    assert [(row.error, row.max_error) for row in rows] == [(1, 0.5)] * 2 + [(0, 0)] * 3


def test_modes_by_name_and_by_settings_with_a_refusal():
    modes = ["default", "allow_hf32", {"overflow": "inf_nan"}]
    found = ne.sweep(product, A, B, chips=["910B", "910A"], modes=modes)
    assert [row.error for row in found.rows] == [0, 1, 0, 1, 1, None]
    assert found.rows[2].mode == "overflow=inf_nan"
    assert "910A has no inf_nan mode" in found.rows[5].note
    assert "910A has no inf_nan mode" in found._repr_html_()
    assert [row.chip for row in ne.sweep(product, A, B, modes="default", chip="950").rows] == [
        "950"
    ]


def test_it_counts_overflows_and_raises_no_flag():
    with ne.settings(chip="910A"):
        (row,) = ne.sweep(jnp.exp, np.float16([1, 12, 13]), modes="default").rows
        assert (row.overflows, ne.npu.get_npu_overflow_flag()) == (2, False)


@pytest.mark.parametrize("given", [{"chips": ["910B", "910X"]}, {"modes": ["default", "hf23"]}])
def test_a_wrong_name_is_refused_before_any_run(given):
    with pytest.raises(ValueError, match="Unknown"):
        ne.sweep(lambda: pytest.fail("It ran."), **given)


def test_a_mode_that_a_chip_lacks_is_noted():
    found = ne.sweep(lambda x: x * x, np.float32([0.1]), chips=["910B", "A100"], modes="force_fp16")
    assert [row.note for row in found.rows] == ["", "this chip has no precision modes"]
