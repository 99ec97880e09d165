"""The picture of memory against time."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from jaxckpt._common.sizes import format_bytes
from jaxckpt._report import drawing
from jaxckpt._search.ladder import model_scale, pareto_candidates
from jaxckpt._search.outcome import Outcome


def frontier_figure(outcome: Outcome, width: float = 6.5) -> Figure:
    problem, budget = outcome.problem, outcome.budget
    plain, ours, pool = outcome.plain_memory, outcome.memory, outcome.usual_candidates()
    best = pareto_candidates(pool)
    figure = drawing.new_figure(width, 4)
    axes, (blue, orange, *_) = figure.subplots(), drawing.COLORS

    scale = model_scale(plain, best[-1])
    peaks = [plain.peak - plain.temporaries + scale * each.estimate.peak for each in best]
    overheads = [problem.overhead(each) for each in best]
    axes.plot(peaks, overheads, ".-", color=drawing.DARK, lw=1, ms=4, label="the model's estimate")
    tried = [
        (memory.peak, problem.overhead(each))
        for each in pool
        if each.choice not in (problem.plain, outcome.choice)
        and (memory := outcome.compiler.measurements.get(each.choice))
    ]
    if tried:
        axes.plot(*zip(*tried, strict=True), "o", color=blue, mfc="white", label="also compiled")
    refused = ", refused" if plain.refused else ""
    label = f"plain: {format_bytes(plain.peak)}{refused}"
    axes.plot(plain.peak, 0, "s", color=drawing.INK, ms=7, label=label)
    label = f"this plan: {format_bytes(ours.peak)}, {outcome.overhead:+.1%}"
    axes.plot(ours.peak, outcome.overhead, "*", color=orange, mec=drawing.INK, ms=15, label=label)

    most = max(1, plain.peak, ours.peak, *peaks, *(peak for peak, _ in tried))
    if budget is not None:
        near = budget <= drawing.FARTHEST_BUDGET * most
        label = f"budget: {format_bytes(budget)}" + ("" if near else ", off the scale")
        axes.axvline(budget, color=drawing.ALARM, linestyle="--", label=label, zorder=1)
        most = max(most, budget) if near else most
    slowest = max(0.01, outcome.overhead, *overheads, *(overhead for _, overhead in tried))
    # Ever smaller microbatches cost without limit, and would flatten the rest.
    slowest = min(slowest, max(2, 2 * outcome.overhead))
    fastest = min(0, *overheads)
    span, labels = slowest - fastest, ("peak memory on each device", "extra time, estimated")
    drawing.style_axes(axes, "Memory against time", *labels)
    axes.set(xlim=(0, 1.06 * most), ylim=(fastest - 0.05 * span, slowest + 0.08 * span))
    drawing.count_bytes(axes.xaxis, 1.06 * most)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
    entries = [(line, str(line.get_label())) for line in reversed(axes.get_lines())]
    drawing.legend(figure, entries, loc="outside lower left", ncols=3 if width > 6 else 2)
    return figure
