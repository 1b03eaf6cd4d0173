"""MkDocs hooks that let one link work both on a repository page and in the site.

Pages link to files by their paths in the repository. MkDocs sees only docs/, so each file outside it that
a page links to becomes a page of the site.
"""

from __future__ import annotations

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
ROOT_PAGES = {ROOT / "README.md": "index.md", ROOT / "CONTRIBUTING.md": "contributing.md"}

# The path in [text](path#anchor) or in <img src="path">. An address has a colon, so it does not match.
LINK = re.compile(r'(?:(?<=\]\()|(?<=src="))[\w./-]+(?=[)#"])')


def place_in_site(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    flat_name = "-".join(path.relative_to(ROOT).parts).lstrip(".")
    return ROOT_PAGES.get(path, f"source/{flat_name}.md")


def listing(path: Path) -> str:
    """A page that shows a source file. The site's search leaves it out."""
    text = path.read_text(encoding="utf-8")
    language = path.suffix.lstrip(".") or "text"
    title = path.relative_to(ROOT).as_posix()
    return f"---\nsearch:\n  exclude: true\n---\n# `{title}`\n\n````{language}\n{text}````\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, place in ROOT_PAGES.items():
        files.append(File.generated(config, place, content=path.read_text(encoding="utf-8")))

    for page in [*ROOT_PAGES, *DOCS.glob("*.md")]:
        for link in LINK.findall(page.read_text(encoding="utf-8")):
            path = (page.parent / link).resolve()
            if path.is_file() and not files.get_file_from_path(place_in_site(path)):
                files.append(File.generated(config, place_in_site(path), content=listing(path)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    if page.file.src_uri.startswith("source/"):
        return markdown
    folder = ROOT if page.file.src_uri in ROOT_PAGES.values() else DOCS

    def rewritten(link: re.Match[str]) -> str:
        path = (folder / link[0]).resolve()
        return place_in_site(path) if path.is_file() else link[0]

    return LINK.sub(rewritten, markdown)
