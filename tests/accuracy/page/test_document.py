import re
from pathlib import Path

from npu_emu.accuracy.page.columns import VERDICTS
from npu_emu.accuracy.reports.rows import Verdict
from tests.accuracy.page.samples import long_run, training


def test_every_verdict_has_a_place_in_the_order_and_a_colour():
    training().save("report.html")
    page = Path("report.html").read_text("utf-8")
    assert sorted(VERDICTS) == sorted(Verdict)
    assert [x for x in Verdict if not re.search(rf"\.{x}\b.*--tone:", page)] == []


def test_the_page_forbids_the_network_and_names_no_address():
    training().save("report.html")
    page = Path("report.html").read_text("utf-8")
    assert "content=\"default-src 'none';" in page
    assert not any(text in page for text in ("://", "src=", "url(", "unsafe-"))


def test_a_notebook_gets_findings_first_and_nothing_that_reaches_other_cells():
    fragment = training("<b>\ud800" + "x" * 100_000)._repr_html_()
    assert fragment.index("FAILED") < fragment.index("overflows.") < fragment.index("<table")
    assert "&lt;b&gt;\\ud800" in fragment
    assert not any(text in fragment for text in ("<script", "<style", " id="))
    assert len(fragment.encode()) < 20_000
    assert len(long_run(2000)._repr_html_()) < 50_000
