"""The report's plots, as SVG to put inside a page."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

INK, FAINT, ACCENT, SECOND = "#46535c", "#c9d1d6", "#0b7a75", "#d9822b"


@contextmanager
def _chart(charts: list[Markup], x_label: str, y_label: str) -> Iterator[Axes]:
    """Yield empty axes, and add their picture to `charts`."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        # The browser sets the text, so matplotlib's own font may lack a class name's letters.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        matplotlib.rcdefaults()
        matplotlib.rc("svg", fonttype="none", hashsalt=str(len(charts)))
        matplotlib.rc("text", parse_math=False, color=INK)
        matplotlib.rc("axes", edgecolor=FAINT, labelcolor=INK)
        matplotlib.rc("legend", frameon=False, fontsize=9)
        figure = Figure(figsize=(4.6, 3.4))
        figure.subplots_adjust(0.17, 0.15, 0.95, 0.97)  # a fitted layout would draw it twice
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(color=FAINT, labelcolor=INK)
        yield axes
        svg = io.StringIO()
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(svg, format="svg", transparent=True, metadata=unsigned)
    charts.append(Markup(svg.getvalue()[svg.getvalue().index("<svg") :]))


def add_scatter(
    charts: list[Markup],
    quantity: str,
    true: np.ndarray,
    found: np.ndarray,
    fit: tuple[float, float] | None,
) -> None:
    """A point for each image, linked to its place in the report. `fit` is slope and intercept."""
    with _chart(charts, f"Labelled {quantity}", f"Predicted {quantity}") as axes:
        span = np.array([0, 1.06 * (max(true.max(), found.max()) or 1)])
        axes.plot(span, span, color=FAINT, linestyle="--", label="perfect")
        if fit:
            slope, intercept = fit
            label = f"fit: y = {slope:.2f} x {'-' if intercept < 0 else '+'} {abs(intercept):.1f}"
            axes.plot(span, slope * span + intercept, color=SECOND, label=label)
        size = 30 if len(true) < 200 else 10
        points = axes.scatter(true, found, size, ACCENT, alpha=0.7, lw=0, zorder=3, clip_on=False)
        points.set_urls([f"#image-{index}" for index in range(len(true))])
        axes.set(xlim=span, ylim=span)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=found.dtype.kind != "f"))
        axes.legend(loc="upper left")


def add_histogram(charts: list[Markup], quantity: str, values: np.ndarray) -> None:
    """How many images have each value."""
    with _chart(charts, quantity, "Images") as axes:
        if values.dtype.kind == "f":
            values = values.astype(float).round(6)  # rounding errors alone leave no room for bins
            span = None if np.ptp(values) > 1e-4 else (0, 1.02 * values.max() or 1)
            bins = np.histogram_bin_edges(values, 20, span)
        else:
            step = np.ptp(values) // 20 + 1
            bins = np.arange(values.min(), values.max() + step + 1, step) - 0.5
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.hist(values, bins.tolist(), color=ACCENT, rwidth=0.92)
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))


def add_sizes(charts: list[Markup], quantity: str, found: np.ndarray, true: np.ndarray) -> None:
    """The distribution of object areas, on a logarithmic axis."""
    both = np.concatenate([found, true])
    low, high = both.min() / 1.2, both.max() * 1.2
    bins = np.geomspace(low, high, 31)
    with _chart(charts, quantity, "Objects") as axes:
        axes.stairs(np.histogram(found, bins)[0], bins, fill=True, color=ACCENT, label="predicted")
        if len(true):
            axes.stairs(np.histogram(true, bins)[0], bins, color=SECOND, lw=1.6, label="labelled")
            axes.legend()
        axes.set_xscale("log")
        steps: Sequence[float] = (1,) if high > 300 * low else (1, 2, 5)
        ticks = LogLocator(subs=steps) if high > 6 * low else MaxNLocator(5)
        axes.xaxis.set_major_locator(ticks)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axes.minorticks_off()
        if low < 0.1 or high > 1000:  # long labels would run into each other
            axes.figure.autofmt_xdate(bottom=0.25)
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
