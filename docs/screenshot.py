"""Remake images/report.png from a run of SmolLM2, in Chromium: `python -m docs.screenshot`."""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).parent
SCRIPT = DOCS.parent / "examples/pytorch/smollm2.py"
WIDTH = 1280


def main() -> None:
    """Run the example with a layer spoilt, and picture its page down to the plots by layer."""
    from PIL import Image

    from tests.accuracy.page.browser import chromium, set_screen

    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        command = ["npu_emu", "run", "--reference", "--report", page, SCRIPT, "--spoil", "7"]
        subprocess.run([sys.executable, "-m", *command], check=True)
        with chromium() as browser:
            set_screen(browser, WIDTH, 4000)
            browser.get(page.as_uri())
            last = browser.find_element("id", "layers").rect
            picture = Image.open(io.BytesIO(browser.get_screenshot_as_png()))
    picture = picture.crop((0, 0, WIDTH, last["y"] + last["height"] + 20)).convert("RGB")
    picture.save(DOCS / "images/report.png", optimize=True)


if __name__ == "__main__":
    main()
