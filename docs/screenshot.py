"""Remake images/report.png from a run of SmolLM2, in Chromium: `python -m docs.screenshot`."""

import subprocess
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).parent
SCRIPT = DOCS.parent / "examples/pytorch/smollm2.py"
WIDTH = 1280


def picture(page: Path) -> None:
    """Save a picture of `page`, from its top to the end of the plots by layer."""
    from tests.accuracy.page.browser import chromium, set_screen  # It needs the `test` extra.

    with chromium() as browser:
        set_screen(browser, WIDTH)
        browser.get(page.as_uri())
        plots = browser.find_element("id", "layer-plots").rect
        set_screen(browser, WIDTH, int(plots["y"] + plots["height"]) + 12)
        browser.execute_cdp_cmd("Emulation.setScrollbarsHidden", {"hidden": True})
        browser.refresh()
        browser.save_screenshot(DOCS / "images/report.png")


def main() -> None:
    """Run the example with one layer spoilt, and picture its report."""
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        command = ["npu_emu", "run", "--reference", "--report", page, SCRIPT, "--spoil", "7"]
        subprocess.run([sys.executable, "-m", *command], check=True)
        picture(page)


if __name__ == "__main__":
    main()
