"""Helpers for the pictures. They avoid pyplot, so they need no display and leave no state."""

import io
from collections.abc import Sequence
from typing import Any

from matplotlib import font_manager, rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from jaxckpt._text import printable

INK, FAINT, GRID, ALARM = "#1f2430", "#667085", "#e6e8ec", "#c2182b"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
LIGHT, DARK = "#c9ced8", "#6b7385"
FARTHEST_BUDGET = 2  # In multiples of the peak. A line beyond that would flatten the picture.
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


class Picture(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        return png(self)


def new_figure(width: float, height: float) -> Figure:
    figure = Picture((width, height), dpi=110, facecolor="white", layout="constrained")
    FigureCanvasAgg(figure)
    return figure


def png(figure: Figure, dpi: float | None = None) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=dpi or figure.dpi, facecolor="white")
    return file.getvalue()


def style_axes(axes: Axes, title: str, x_label: str, y_label: str) -> None:
    axes.set_facecolor("white")
    axes.set_title(title, loc="left", color=INK, size=11, weight="bold", **_LITERAL)
    axes.set_xlabel(x_label, color=FAINT, size=9, **_LITERAL)
    axes.set_ylabel(y_label, color=FAINT, size=9, **_LITERAL)
    axes.tick_params(which="both", colors=FAINT, labelsize=9, length=0, pad=5)
    axes.spines[:].set_visible(False)
    axes.grid(axis="y", color=GRID, linewidth=0.8)
    axes.set_axisbelow(True)


def count_bytes(axis: Axis, most: float) -> None:
    """Put the ticks of an axis of bytes at round numbers of one unit."""
    power = min(max(int(most / 2).bit_length() - 1, 0) // 10, 4)
    factor, unit = 1024**power, ("B", "KiB", "MiB", "GiB", "TiB")[power]
    ticks = MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]).tick_values(0, most / factor)
    axis.set_ticks([tick * factor for tick in ticks if tick * factor <= most])
    axis.set_major_formatter(FuncFormatter(lambda n, _: f"{n / factor:g} {unit}" if n else "0"))


def write(axes: Axes, text: str, at: tuple[float, float], offset: Any, **style: Any) -> None:
    note = axes.annotate(text, at, offset, textcoords="offset points", annotation_clip=False)
    note.update({"fontsize": 9, "color": INK, "in_layout": False, **_LITERAL, **style})


def legend(figure: Figure, entries: Sequence[tuple[Artist, str]], **placement: Any) -> None:
    """Add a legend whose `drawable` labels are literal: no mathtext, and none hidden for a `_`."""
    handles = [handle for handle, _ in entries]
    box = figure.legend(handles, ["?"] * len(entries), frameon=False, fontsize=9, **placement)
    for text, (_, label) in zip(box.get_texts(), entries, strict=True):
        text.set(text=label, color=INK, **_LITERAL)


def drawable(text: str) -> str:
    """`text`, with escapes for the characters that the fonts lack."""
    return printable(text, _has_glyph)


def _has_glyph(letter: str) -> bool:
    """Whether a font that matplotlib is set to use can draw `letter`."""
    families = (font_manager.FontProperties(family=[name]) for name in rcParams["font.family"])
    fonts = (font_manager.get_font(font_manager.findfont(family)) for family in families)
    return any(font.get_char_index(ord(letter)) for font in fonts)
