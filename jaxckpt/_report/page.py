"""A plan as HTML: a page of its own, or a part of a notebook."""

import base64
import html
from collections.abc import Iterable
from importlib import resources

from matplotlib.figure import Figure

from jaxckpt._common.sizes import format_bytes
from jaxckpt._report import drawing
from jaxckpt._report.frontier import frontier_figure
from jaxckpt._report.memory_plot import MemoryPicture
from jaxckpt._report.parts import SPEC_COLUMNS, UNLISTED, spec_rows
from jaxckpt._report.table import part_rows, remarks, title
from jaxckpt._report.values import FATES, value_table
from jaxckpt._search.outcome import Outcome
from jaxckpt._text import printable

_PATIENCE = 5  # The seconds that a notebook's view may spend on compiling one program.
_ROWS = 15  # The most rows of values for each fate.


def page(outcome: Outcome) -> str:
    frontier = _image(frontier_figure(outcome, 5.4), "The frontier of memory against time")
    body = _report(
        _summary(outcome),
        "<h2>What fills the peak</h2>",
        _parts(outcome),
        "<h2>Memory over the step</h2>",
        _memory(MemoryPicture(outcome)),
        f'<h2>What other budgets would cost</h2><div class="pictures">{frontier}</div>',
        "<h2>What the backward pass needs</h2>",
        _values(outcome),
    )
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>jaxckpt: plan for {_html(outcome.program.target.name)}</title>\n</head>\n"
        f'<body style="margin:0;background:#fff">\n<main style="max-width:62rem;margin:auto">\n'
        f"{body}\n</main>\n</body>\n</html>\n"
    )


def notebook_view(outcome: Outcome) -> str:
    """A plan's HTML in a notebook. It skips the frontier's search, and any slow compilation."""
    picture = MemoryPicture(outcome, _PATIENCE)
    waits = any(not (panel.timeline or panel.memory.refused) for panel in picture.panels)
    return _report(
        _summary(outcome),
        _memory(picture),
        "<p><code>plot()</code> compiles what is missing, and draws it.</p>" if waits else "",
        f"<details><summary>What fills the peak</summary>{_parts(outcome)}</details>",
        "<details><summary>What the backward pass needs</summary>",
        _values(outcome),
        "</details>",
    )


def _report(*parts: str) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    # The two other classes keep MathJax away from the dollar signs in names.
    opening = '<div class="jaxckpt tex2jax_ignore mathjax_ignore">'
    return "\n".join([opening, f"<style>\n{style}</style>", *parts, "</div>"])


def _summary(outcome: Outcome) -> str:
    peak, plain = outcome.memory.peak, outcome.plain_memory.peak
    refused = ", which the compiler refuses" if outcome.plain_memory.refused else ""
    cards = [
        (format_bytes(peak), f"peak, {peak / max(plain, 1):.0%} of plain"),
        (format_bytes(plain), f"plain{refused}"),
        (f"{outcome.best_known_overhead:+.1%}", f"time, {outcome.time_is}"),
    ]
    rows = [
        f"<dt>{word}</dt><dd>{_html(text)}</dd>"
        if word
        else f'<dd class="alone">{_html(text)}</dd>'
        for word, text in remarks(outcome)
    ]
    heading = _html(title(outcome))
    shown = "".join(f"<div><b>{figure}</b> {meaning}</div>" for figure, meaning in cards)
    return f'<h1>{heading}</h1>\n<div class="cards">{shown}</div>\n<dl>{"".join(rows)}</dl>'


def _memory(picture: MemoryPicture) -> str:
    images = [_image(picture.panel_figure(panel), panel.title) for panel in picture.panels]
    keys = [
        f'<li><i style="background:{key.color}"></i><div>{_html(key.name)} '
        + (f"<small>{_html(key.holds)}</small> " if key.holds else "")
        + (f"<code>{_html(key.code)}</code>" if key.code else "")
        + "</div></li>"
        for key in picture.keys
    ]
    return (
        f'<div class="pictures">{"".join(images)}</div>\n'
        f"<ul>{''.join(keys)}</ul>\n<p><small>{_html(picture.caption)}</small></p>"
    )


def _values(outcome: Outcome) -> str:
    table = value_table(outcome.profile, outcome.choice.recipe, _ROWS)
    if not table:
        return "<p>It needs no value from the forward pass, or only a few bytes.</p>"
    heading, *rows = table
    meanings = " ".join(dict.fromkeys(FATES[fate] for fate, *_ in rows))
    return f"<p><small>{meanings}</small></p>\n{_table(heading, rows, 'values')}"


def _parts(outcome: Outcome) -> str:
    parts = _table(("part", "bytes", "where"), part_rows(outcome), "parts")
    if not (rows := spec_rows(outcome.program)):
        return parts
    return f"{parts}<p></p>{_table(SPEC_COLUMNS, rows, 'specs')}<p>{_html(UNLISTED)}</p>"


def _table(columns: Iterable[str], rows: Iterable[Iterable[str]], kind: str) -> str:
    head, body = _row("th", columns), "".join(_row("td", row) for row in rows)
    return (
        f'<div class="wide {kind}"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'
    )


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{_html(cell)}</{tag}>' for cell in cells)}</tr>\n"


def _image(figure: Figure, description: str) -> str:
    data, width = base64.b64encode(drawing.png(figure, 200)).decode(), 100 * figure.get_figwidth()
    return (
        f'<img alt="{_html(description)}" width="{width:.0f}" src="data:image/png;base64,{data}">'
    )


def _html(text: str) -> str:
    return html.escape(printable(text))
