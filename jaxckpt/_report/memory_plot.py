"""The picture of memory over the step."""

import linecache
import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from jaxckpt._common.sizes import format_bytes
from jaxckpt._graph.hlo import Module
from jaxckpt._graph.source import Line
from jaxckpt._report import drawing
from jaxckpt._report.liveness import Timeline, timeline
from jaxckpt._search.measurements import Memory
from jaxckpt._search.outcome import Outcome
from jaxckpt._text import shorten

_LEAST_SHARE = 0.01  # A line is named only if it holds this share of a program's peak.
_LONGEST_LABEL = 120


class Panel(NamedTuple):
    name: str
    memory: Memory
    timeline: Timeline | None

    @property
    def title(self) -> str:
        return f"{self.name}: {format_bytes(self.memory.peak)}"


class LegendEntry(NamedTuple):
    color: str
    name: str
    holds: str = ""
    code: str = ""


class MemoryPicture:
    """The plain program's memory beside the planned one's, or one panel if they are the same.

    A program that would take over `patience` seconds to compile shows its peak only.
    """

    def __init__(self, outcome: Outcome, patience: float = math.inf) -> None:
        self._budget, self._places = outcome.budget, outcome.profile.graph.places
        programs = [("Plain", outcome.problem.plain, outcome.plain_memory)]
        programs += [("Planned", outcome.choice, outcome.memory)]
        if outcome.choice == outcome.problem.plain:
            programs = [("Plain, which is the plan", outcome.choice, outcome.memory)]
        may_compile = outcome.compiler.measurements.seconds_to_compile <= patience
        self.panels = []
        for name, choice, memory in programs:
            text = outcome.compiler.listing(choice).text(may_compile and not memory.refused)
            over_time = None if text is None else timeline(Module(text, self._places.lines), memory)
            self.panels.append(Panel(name, memory, over_time))
        self._timelines = [panel.timeline for panel in self.panels if panel.timeline]
        self._colors = dict(zip(self._largest_lines(), drawing.COLORS, strict=False))

    def _largest_lines(self) -> list[Line]:
        """The user's lines, by the largest share of either program's peak that they hold."""
        shares: dict[Line, float] = {}
        for _, memory, over_time in self.panels:
            for line, held in over_time.held.items() if over_time else ():
                if line is not None:
                    shares[line] = max(shares.get(line, 0), held.max() / max(memory.peak, 1))
        named = [line for line in shares if shares[line] >= _LEAST_SHARE]
        return sorted(named, key=lambda line: (-shares[line], line))

    @property
    def keys(self) -> list[LegendEntry]:
        keys = []
        for line, color in self._colors.items():
            holders = [each for each in self._timelines if line in each.held]
            most = format_bytes(max(each.held[line].max() for each in holders))
            largest = max((each.largest[line] for each in holders), key=lambda array: array.size)
            holds, code = f"up to {most}, largest {largest.type}", linecache.getline(*line).strip()
            keys.append(LegendEntry(color, self._places.name(line), holds, code))
        others = "other temporaries" if keys else "temporaries"
        keys.append(LegendEntry(drawing.LIGHT, others))
        return [*keys, LegendEntry(drawing.DARK, "arguments and results")]

    @property
    def caption(self) -> str:
        if not self._timelines:
            return "Peaks are the compiler's own."
        scales = " and ".join(f"{each.scale:.2f}" for each in self._timelines)
        return f"Buffers alive in the compiler's schedule, scaled by {scales} to its own peak."

    def figure(self) -> Figure:
        keys = self.keys
        figure = drawing.new_figure(9, 3.5 + 0.21 * len(keys))
        grid = figure.add_gridspec(1, len(self.panels), wspace=0.04)
        row = grid.subplots(sharey=True, squeeze=False)[0]
        for axes, panel in zip(row, self.panels, strict=True):
            self._draw(axes, panel)
            axes.label_outer()
        entries = [(Patch(color=key.color), _label(key)) for key in keys]
        title = {"title": self.caption, "title_fontsize": 8, "alignment": "left"}
        drawing.legend(figure, entries, loc="outside lower left", **title)
        figure.legends[0].get_title().set_color(drawing.FAINT)
        return figure

    def panel_figure(self, panel: Panel) -> Figure:
        """One panel alone and with no legend, for a page that has to fit any width."""
        figure = drawing.new_figure(4.6 if len(self.panels) > 1 else 6, 3.2)
        self._draw(figure.subplots(), panel)
        return figure

    def _draw(self, axes: Axes, panel: Panel) -> None:
        memory, over_time = panel.memory, panel.timeline
        fixed = memory.peak - memory.temporaries
        axes.fill_between([0, 1], 0, fixed, color=drawing.DARK, linewidth=0)
        if over_time is None:
            hatched = {"facecolor": "#f3f4f6", "edgecolor": drawing.LIGHT, "hatch": "//"}
            axes.fill_between([0, 1], fixed, memory.peak, linewidth=0, **hatched)  # type: ignore[arg-type]
            axes.plot([0, 1], [memory.peak] * 2, color=drawing.INK, linewidth=0.8)
            why = "The compiler refuses it.\nOnly its peak is known."
            style = {"ha": "center", "va": "top", "backgroundcolor": "white"}
            text = why if memory.refused else "Only its peak is at hand."
            drawing.write(axes, text, (0.5, memory.peak), (0, -10), **style)
        else:
            self._stack(axes, over_time, fixed)
        top = max(1, *(each.memory.peak for each in self.panels))
        if self._budget is not None:
            label = f"budget {format_bytes(self._budget)}"
            style = {"color": drawing.ALARM, "ha": "right", "weight": "bold"}
            if self._budget <= drawing.FARTHEST_BUDGET * top:
                top = max(top, self._budget)
                axes.axhline(self._budget, color=drawing.ALARM, linestyle="--", label="budget")
                if panel is self.panels[-1]:
                    drawing.write(axes, label, (1, self._budget), (0, 4), **style)
            elif panel is self.panels[-1]:
                drawing.write(axes, f"{label} ↑", (1, top), (0, 6), **style)
        drawing.style_axes(axes, panel.title, "progress through the step", "memory on each device")
        axes.set(xlim=(0, 1), ylim=(0, 1.1 * top), xticks=[0, 0.5, 1])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        drawing.count_bytes(axes.yaxis, 1.1 * top)

    def _stack(self, axes: Axes, over_time: Timeline, fixed: int) -> None:
        top = fixed + over_time.total
        x, floor = np.linspace(0, 1, len(top)), np.full(len(top), float(fixed))
        axes.fill_between(x, floor, top, color=drawing.LIGHT, linewidth=0)
        for line, color in self._colors.items():
            ceiling = floor + over_time.held.get(line, 0)
            axes.fill_between(x, floor, ceiling, color=color, linewidth=0)
            floor = ceiling
        axes.plot(x, top, color=drawing.INK, linewidth=0.6)


def _label(key: LegendEntry) -> str:
    if not key.holds:
        return key.name
    name, code = drawing.drawable(key.name), drawing.drawable(key.code)
    label = f"{shorten(name, 60)}  ({key.holds})   {code}".rstrip()
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"
