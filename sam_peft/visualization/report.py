"""`report.html`: one file that opens offline, and decodes only the image that is on show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sam_peft import __version__
from sam_peft.formats.atomic import atomic_path
from sam_peft.formats.palette import distinct_colour
from sam_peft.formats.records import Legend
from sam_peft.visualization.charts import add_histogram, add_scatter, add_sizes
from sam_peft.visualization.panel import Panel, photo_pixels

SHARP_WORST_IMAGES = 12
MOST_CHARTED_CLASSES = 8
HEADLINES = {
    "count/error": ("Count error", "{:.1%}", "miscounts, as a share of the labelled objects"),
    "count/class_error": ("Count error by class", "{:.1%}", "where a wrong class is wrong too"),
    "objects/AP50": ("AP50", "{:.3f}", "average precision at half overlap; 1 is perfect"),
    "objects/precision": ("Precision", "{:.1%}", "of the finds are labelled objects"),
    "objects/recall": ("Recall", "{:.1%}", "of the labelled objects were found"),
    "count/adjusted_R2": ("Adjusted R²", "{:.3f}", "of predicted on labelled count"),
    "regions/mIoU": ("Mean IoU", "{:.3f}", "overlap with the labels; 1 is perfect"),
    "regions/mDice": ("Mean Dice", "{:.3f}", "F1 score of the pixels"),
    "regions/accuracy": ("Pixel accuracy", "{:.1%}", "of the pixels have the right class"),
    "episodes/mIoU": ("mIoU", "{:.3f}", "the benchmark's mean over classes"),
    "episodes/FB-IoU": ("FB-IoU", "{:.3f}", "the mean for foreground and background"),
}


@dataclass
class Report:
    """What a report says besides its images. With `metrics`, the panels must hold the truth."""

    title: str
    legend: Legend
    notes: Sequence[str] = ()
    metrics: dict[str, float] | None = None
    pixel_size: float = 1.0
    unit: str = "px"
    failed: Sequence[str] = ()


@dataclass
class _Line:
    """An image's line in the list. Amounts are, by class, counts or percentages of the image."""

    file: Path
    name: str
    found: np.ndarray
    true: np.ndarray
    missed: float
    false: float
    found_areas: list[np.ndarray]
    true_areas: list[np.ndarray]


def write_report(path: Path, report: Report, panels: Sequence[Path]) -> None:
    """Write the saved `panels` in their order or, where they are scored, the worst first."""
    legend, scored = report.legend, report.metrics is not None
    lines = [_read_line(file, legend) for file in panels]
    lines.sort(key=lambda line: -(line.missed + line.false))
    pages = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    pages.filters["figure"] = _figure
    page = pages.get_template("report.html").generate(
        report=report,
        version=__version__,
        scored=scored,
        regions=legend.task == "regions",
        lines=lines,
        cards=_cards(report, lines),
        classes=_class_summaries(report, lines) if lines else [],
        charts=_charts(report, lines) if lines else [],
        tables=_metric_tables(report.metrics or {}),
        colours=["#{:02x}{:02x}{:02x}".format(*distinct_colour(k)) for k in _labels(legend)],
        views=_views(lines, SHARP_WORST_IMAGES if scored else 0),
    )
    with (
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.writelines(page)


def _labels(legend: Legend) -> range:
    return range(len(legend.classes))


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value == round(value) or abs(value) >= 1000 else f"{value:.4g}"


def _read_line(file: Path, legend: Legend) -> _Line:
    panel = Panel.load(file)
    regions = legend.task == "regions"
    weight = 100 / (panel.shape[0] * panel.shape[1]) if regions else 1
    areas = [
        [np.array(own, np.float32) for own in side]
        for side in (panel.found, panel.true or [[]] * len(legend.classes))
    ]
    found, true = (
        np.array([own.sum() * weight if regions else len(own) for own in side]) for side in areas
    )
    return _Line(file, panel.name, found, true, panel.missed * weight, panel.false * weight, *areas)


def _views(lines: list[_Line], sharp: int) -> Iterator[dict[str, Any]]:
    for index, line in enumerate(lines):
        panel = Panel.load(line.file)
        yield {
            "shape": panel.shape,
            "photo": panel.photo if index < sharp else panel.photo_within(photo_pixels(len(lines))),
            "layers": panel.layers,
            "overlay": panel.overlay and quote(panel.overlay, errors="surrogateescape"),
        }


def _cards(report: Report, lines: list[_Line]) -> list[tuple[str, str, str]]:
    """The headline figures: name, value and explanation."""
    cards = [("Images", f"{len(lines):,}", "")]
    if report.metrics is not None:
        # Region metrics pool the episodes of all classes, and would be taken for the benchmark's.
        group = "episodes/" if "episodes/mIoU" in report.metrics else ""
        return cards + [
            (name, layout.format(report.metrics[key]), meaning)
            for key, (name, layout, meaning) in HEADLINES.items()
            if key in report.metrics and key.startswith(group)
        ]
    totals = np.array([line.found.sum() for line in lines])
    if lines and report.legend.task == "objects":
        span = f"from {totals.min():,} to {totals.max():,}"
        cards.append(("Objects", f"{totals.sum():,}", ""))
        cards.append(("Median count", _figure(float(np.median(totals))), span))
        cards.append(("Empty images", f"{(totals == 0).sum():,}", "with nothing found"))
    return cards


def _pooled_areas(report: Report, lines: list[_Line], label: int) -> tuple[np.ndarray, np.ndarray]:
    """A class's found and true areas over all images, in the report's unit."""
    found = np.concatenate([line.found_areas[label] for line in lines], dtype=float)
    true = np.concatenate([line.true_areas[label] for line in lines], dtype=float)
    return found * report.pixel_size**2, true * report.pixel_size**2


def _class_summaries(report: Report, lines: list[_Line]) -> list[dict[str, float | None]]:
    summaries = []
    found = np.array([line.found for line in lines])
    true = np.array([line.true for line in lines])
    for label in _labels(report.legend):
        areas, _ = _pooled_areas(report, lines, label)
        if report.legend.task == "regions":
            own = {
                "Mean predicted share (%)": found[:, label].mean(),
                "Mean labelled share (%)": true[:, label].mean(),
                f"Total predicted area ({report.unit}²)": areas.sum(),
            }
        else:
            own = {
                "Objects predicted": len(areas),
                "Objects labelled": true[:, label].sum(),
                "Mean count": found[:, label].mean(),
                f"Median area ({report.unit}²)": np.median(areas) if len(areas) else None,
            }
        scored = report.metrics is not None
        summaries.append({key: own[key] for key in own if scored or "labelled" not in key})
    return summaries


def _charts(report: Report, lines: list[_Line]) -> list[Markup]:
    charts: list[Markup] = []
    classes, objects = report.legend.classes, report.legend.task == "objects"
    found = np.array([line.found for line in lines])
    true = np.array([line.true for line in lines])
    commonest = np.argsort(-(found + true).sum(0), kind="stable")[:MOST_CHARTED_CLASSES]
    for label in sorted(commonest):
        name = classes[label]
        quantity = f"count of {name}" if objects else f"share of {name} (%)"
        if report.metrics is not None:
            suffix = f"/{name}" if len(classes) > 1 else ""
            slope, intercept = f"count/slope{suffix}", f"count/intercept{suffix}"
            figures = report.metrics
            fit = (figures[slope], figures[intercept]) if slope in figures else None
            add_scatter(charts, quantity, true[:, label], found[:, label], fit)
        elif len(lines) > 1:
            add_histogram(charts, quantity[0].upper() + quantity[1:], found[:, label])
        if objects and (found + true)[:, label].any():
            areas = _pooled_areas(report, lines, label)
            add_sizes(charts, f"Area of {name} ({report.unit}²)", *areas)
    return charts


def _metric_tables(metrics: dict[str, float]) -> dict[str, dict[str | None, dict[str, float]]]:
    """`GROUP/FIGURE[/CLASS]` as a table for each group, with None as the row of all classes."""
    tables: dict[str, dict[str | None, dict[str, float]]] = {}
    for key, value in metrics.items():
        group, figure, *name = key.split("/", 2)
        figure = figure.removeprefix("m") if figure in ("mIoU", "mDice") else figure
        tables.setdefault(group, {}).setdefault(name[0] if name else None, {})[figure] = value
    return tables
