"""For mkdocs: what the pages need to read well both in the repository and as a site."""

import logging
import re
from pathlib import Path
from typing import Any

log = logging.getLogger("mkdocs.hooks")


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    def as_text(link: re.Match[str]) -> str:
        """The site holds nothing outside `docs/`, so such a link names its file instead."""
        text, path = link["text"], link["path"]
        if not (Path(page.file.abs_src_path).parent / ".." / path).exists():
            log.warning("%s links to ../%s, which does not exist.", page.file.src_uri, path)
        return text if path in text else f"{text} (`{path}`)"

    markdown = re.sub(r"<!-- setup\n.*?-->\n", "", markdown, flags=re.DOTALL)
    return re.sub(r"(?<!!)\[(?P<text>[^]]+)\]\(\.\./(?P<path>[^)#]+)[^)]*\)", as_text, markdown)
