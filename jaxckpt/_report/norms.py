"""The picture of each leaf's gradient norm over time."""

import math
import re
import statistics
from collections.abc import Collection, Iterable, Mapping

from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jaxckpt._report import drawing
from jaxckpt._text import shorten

_SPIKE = 10  # A spike is this many times a leaf's median. A small leaf's noise reaches several.
_MOST_DOTS = 40
_LABEL_WIDTH, _LABEL_LINES = 44, 3


def norms_figure(series: Mapping[str, list[tuple[int, float]]]) -> Figure:
    """Plot `series`, which holds each leaf's `(step, norm)` pairs by its path."""
    paths = sorted(series, key=lambda path: _suspicion(series[path]), reverse=True)
    colors = dict(zip(paths, drawing.COLORS, strict=False))
    labels = _labels(colors, series)
    figure = drawing.new_figure(9, 4)
    axes = figure.subplots()
    logarithmic = any(0 < norm < math.inf for each in series.values() for _, norm in each)
    if logarithmic:
        axes.set_yscale("log")

    entries: list[tuple[Artist, str]] = []
    above = axes.get_xaxis_transform()  # x in steps, and y in fractions of the height.
    for rank, path in enumerate(paths):
        steps, norms = zip(*series[path], strict=True)
        color, layer = colors.get(path, drawing.LIGHT), 2 + 1 / (1 + rank)
        drawn = [n if math.isfinite(n) and (n or not logarithmic) else math.nan for n in norms]
        dots = "." if len(steps) <= _MOST_DOTS or any(map(math.isnan, drawn)) else ""
        width = 1.6 if path in colors else 0.8
        (line,) = axes.plot(steps, drawn, f"{dots}-", color=color, linewidth=width, zorder=layer)
        if path in colors:
            entries.append((line, labels[path]))
        for marker, height, marked in (("x", 1.0, _not_finite), ("v", 0.0, lambda n: n == 0)):
            at = [step for step, norm in series[path] if marked(norm)]
            if at and (logarithmic or marker == "x"):
                style = {"color": color, "transform": above, "clip_on": False, "zorder": layer}
                axes.plot(at, [height] * len(at), marker, markeredgewidth=2, **style)  # type: ignore[arg-type]

    if rest := len(paths) - len(colors):
        entries.append((Line2D([], [], color=drawing.LIGHT), f"{rest} more"))
    for marker, meaning in (("x", "NaN or infinite"), ("v", "zero")):
        if any(line.get_marker() == marker for line in axes.get_lines()):
            entries.append((Line2D([], [], color=drawing.INK, marker=marker, ls=""), meaning))
    title = "Gradient norms, leaf by leaf" if series else "No snapshots yet"
    drawing.style_axes(axes, title, "step", "L2 norm")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if entries:
        drawing.legend(figure, entries, loc="outside right upper")
    return figure


def _labels(named: Iterable[str], paths: Collection[str]) -> dict[str, str]:
    """A distinct label for each `named` path. It is wrapped, since any key may name the layer."""
    everywhere = set.intersection(*(set(_keys(path)) for path in paths)) if paths else set()
    labels: dict[str, str] = {}
    for path in named:
        keys = _keys(path)
        if len(_wrap(keys)) > _LABEL_LINES and len(paths) > 1:
            keys = ["…" if key in everywhere else key for key in keys[:-1]] + keys[-1:]
            keys = [key for at, key in enumerate(keys) if key != "…" or keys[at - 1] != "…"]
        lines = _wrap(keys)
        if len(lines) > _LABEL_LINES:
            lines[_LABEL_LINES - 1 :] = ["…" + lines[-1]]
        label = first = "\n".join(lines) or "the gradient"
        count = 1
        while label in labels.values():
            count += 1
            label = f"{first} ({count})"
        labels[path] = label
    return labels


def _keys(path: str) -> list[str]:
    """A path's keys without their escapes. A slash within a key splits it too."""
    return re.sub(r"\\([\\/])", r"\1", path).split("/")


def _wrap(keys: list[str]) -> list[str]:
    """Wrap a path into lines that end after a slash."""
    lines = [""]
    for at, key in enumerate(keys, 1):
        word = shorten(drawing.drawable(key), _LABEL_WIDTH - 1) + ("/" if at < len(keys) else "")
        if len(lines[-1] + word) > _LABEL_WIDTH:
            lines.append("")
        lines[-1] += word
    return lines


def _not_finite(norm: float) -> bool:
    return not math.isfinite(norm)


def _suspicion(series: list[tuple[int, float]]) -> tuple[float, float, float]:
    """A sort key that ranks the earliest NaN or infinity first, then spikes, then large norms."""
    broke = min((step for step, norm in series if _not_finite(norm)), default=math.inf)
    norms = [norm for _, norm in series if 0 < norm < math.inf] or [0.0]
    rise = max(norms) / (statistics.median_low(norms) or 1)
    return -broke, rise if rise >= _SPIKE else 0, max(norms)
