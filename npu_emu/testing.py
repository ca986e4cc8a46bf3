"""Assertions for accuracy tests. docs/testing.md also has the pytest plugin."""

from npu_emu.accuracy.regression.assertions import assert_close

__all__ = ["assert_close"]
