import inspect
import re
from pathlib import Path

import pytest

import npu_emu as ne
from docs.generate import regenerated
from npu_emu import asc

ROOT = Path(__file__).parent.parent
PAGES = {
    page: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_tables_are_current_and_links_lead_somewhere(page):
    assert PAGES[page] == regenerated(PAGES[page]), "Run `make docs`."
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", PAGES[page])  # `kernel[2](x)` is no link.
    for target in re.findall(r"\]\((?!http)([^)#]+)", prose):
        assert (page.parent / target).exists()


@pytest.mark.parametrize("module", [ne, ne.vector, ne.npu, ne.npu.amp, ne.testing])
def test_every_public_function_has_an_example(module):
    public = {name: getattr(module, name) for name in module.__all__}
    assert [name for name, x in public.items() if callable(x) and ">>>" not in x.__doc__] == []


@pytest.mark.parametrize("module", [asc, asc.adv, asc.lib.host, asc.lib.runtime])
def test_every_function_of_asc_has_an_example(module):
    functions = filter(inspect.isfunction, (getattr(module, name) for name in module.__all__))
    assert [x.__name__ for x in functions if ">>>" not in x.__doc__] == []


def test_every_fact_that_the_source_cites_exists():
    known = {fact.key for fact in ne.facts()}
    topics = "|".join({key.partition(".")[0] for key in known} - {"vector"})
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("precision/**/*.py"))
    cited = set(re.findall(rf'"((?:{topics})\.\w+)"', source))
    assert len(cited) > 30
    assert cited <= known
