"""`python -m npu_emu` is the `npu-emu` command."""

from npu_emu.cli import console

if __name__ == "__main__":
    console()
