"""MkDocs hooks: lay the site out like the repository, and add the API reference to it.

The same relative links then work on a git host and in the site.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from docs.docstrings import module_page

ROOT = Path(__file__).resolve().parent.parent
_RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)#]+)")


def _reference_pages(config: MkDocsConfig) -> list[str]:
    sections = (entry for entry in config.nav if isinstance(entry, dict))
    _, *pages = next(entry["API reference"] for entry in sections if "API reference" in entry)
    return pages


def _repository_files() -> Iterator[Path]:
    """The manual's pages, and the files that they link to, such as notebooks and examples."""
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        yield page
        for link in _RELATIVE_LINK.findall(page.read_text("utf-8")):
            target = (page.parent / link).resolve()
            if target.is_file():
                yield target


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """The theme and styles, the repository's files, and a reference page for each module."""
    site = [file for file in files if file.src_dir != config.docs_dir or file.is_css()]
    for path in sorted(set(_repository_files())):
        name = path.relative_to(ROOT).as_posix()
        site.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
    for name in _reference_pages(config):
        site.append(File.generated(config, name, content=module_page(Path(name).stem)))
    return Files(site)


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Link each module's name on the reference's front page to that module's page."""
    if page.file.src_uri == "docs/reference.md":
        for name in _reference_pages(config):
            module = Path(name).stem
            markdown = markdown.replace(f"| `{module}` |", f"| [`{module}`](../{name}) |")
    return markdown
