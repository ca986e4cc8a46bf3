"""The names that docstring examples use, and default settings for every test."""

import os

import numpy as np
import pytest

import npu_emu
from precision.options import ENVIRONMENT_VARIABLES

for variable in ENVIRONMENT_VARIABLES:
    os.environ.pop(variable, None)


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(ne=npu_emu, np=np)
