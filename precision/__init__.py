"""Formats, rounding, chips and policies: data and pure functions.

This package is internal. Its public names are re-exported by `npu_emu`.
"""

__all__: list[str] = []
