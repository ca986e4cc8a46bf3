"""A seeded sample of the operators that the manual says pass. `make opinfo` runs all."""

import random
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "pytorch_operators.md").read_text()
COMPUTED = PAGE.partition("through the dispatcher")[2].split("```")[1].split()


@pytest.mark.parametrize("name", random.Random(0).sample(COMPUTED, 16))
def test_an_operator_agrees_with_the_cpu(name):
    from tests.torch import opinfo  # It takes seconds to import.

    assert opinfo.check(name, samples=2) in (("computed", ""), ("moved", ""))
