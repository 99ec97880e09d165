"""For mkdocs: what the pages need to read well both in the repository and as a site."""

import logging
import re
from pathlib import Path
from typing import Any

log = logging.getLogger("mkdocs.hooks")
ROOT = Path(__file__).parents[1]


def with_module(directive: re.Match[str]) -> str:
    """`::: Name` stands for a class that the package returns but does not export."""
    name = directive["name"]
    for path in sorted((ROOT / "jaxckpt").rglob("*.py")):
        if re.search(rf"^class {name}\b", path.read_text("utf-8"), re.MULTILINE):
            return f"::: {'.'.join(path.relative_to(ROOT).with_suffix('').parts)}.{name}"
    return directive[0]  # mkdocstrings reports it.


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    def as_text(link: re.Match[str]) -> str:
        """The site holds nothing outside `docs/`, so such a link names its file instead."""
        text, path = link["text"], link["path"]
        if not (Path(page.file.abs_src_path).parent / ".." / path).exists():
            log.warning("%s links to ../%s, which does not exist.", page.file.src_uri, path)
        return text if path in text else f"{text} (`{path}`)"

    markdown = re.sub(r"^::: (?P<name>\w+)$", with_module, markdown, flags=re.MULTILINE)
    markdown = re.sub(r"<!-- setup\n.*?-->\n", "", markdown, flags=re.DOTALL)
    return re.sub(r"(?<!!)\[(?P<text>[^]]+)\]\(\.\./(?P<path>[^)#]+)[^)]*\)", as_text, markdown)
