"""Starting the headless Chromium that is installed. None is ever downloaded.

It is found on PATH, or in CHROME_BINARY and CHROMEDRIVER.
"""

import os
import shutil

from selenium import webdriver

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1280,1000"""


def installed(variable, *names):
    found = os.environ.get(variable) or next(filter(None, map(shutil.which, names)), None)
    if not found:
        raise FileNotFoundError(f"{names[0]} is not on PATH, and {variable} is not set.")
    return found


def chromium():
    options = webdriver.ChromeOptions()
    names = "chromium", "chromium-browser", "google-chrome"
    options.binary_location = installed("CHROME_BINARY", *names)
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS.split() + ["--no-sandbox"] * is_root:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    service = webdriver.ChromeService(installed("CHROMEDRIVER", "chromedriver"))
    return webdriver.Chrome(options, service)


def set_screen(browser, width, height=1000, scheme="light"):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
