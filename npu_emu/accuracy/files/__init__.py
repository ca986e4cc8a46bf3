"""Reading and writing users' files."""

from npu_emu.accuracy.files import pickles  # noqa: F401  (it registers itself)
