"""A comparison's tables, as the DSGA paper lays them out, and its plot of accuracy by shots."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from matplotlib import colormaps

from sam_peft.formats.atomic import write_text
from sam_peft.inference.tables import write_csv
from sam_peft.visualization.figures import plot_grid

COSTS = {
    "cost/encoder_parameters": ("Trainable in encoder (M)", 1e6),
    "cost/parameters": ("Trainable in all (M)", 1e6),
    "cost/adapter_FLOPs": ("Adapter GFLOPs", 1e9),
    "cost/encoder_FLOPs": ("Encoder GFLOPs", 1e9),
    "cost/training_seconds": ("Training (min)", 60),
    "cost/image_seconds": ("An image (s)", 1),
}
TABLES = {
    "Foreground (Table I)": [
        "foreground/S",
        *(f"foreground/{kind}_{name}" for name in "FE" for kind in ("mean", "max", "adaptive")),
        "foreground/MAE",
    ],
    "Objects (Table II)": [
        *(f"objects/{name}" for name in ("precision", "recall", "F1", "AP50", "matched_IoU")),
        "count/error",
        "count/adjusted_R2",
    ],
    "Regions": ["regions/mIoU", "regions/mDice"],
}
PLOTTED = "foreground/S", "objects/AP50", "objects/F1", "regions/mIoU"
Row = dict[str, Any]


@dataclass
class Run:
    """`figures` is empty until the run has finished."""

    method: str
    shots: int
    seed: int
    figures: dict[str, float]


def write_comparison(folder: Path, runs: Sequence[Run]) -> None:
    """Write `runs.csv` and `comparison.md`, `.csv` and `.png` for the runs that have finished."""
    done = [run for run in runs if run.figures]
    names = list(dict.fromkeys(name for run in done for name in run.figures))
    each = [
        {"method": run.method, "shots": run.shots, "seed": run.seed}
        | {name: run.figures.get(name) for name in names}
        for run in done
    ]
    write_csv(folder / "runs.csv", list(each[0]), each)
    rows = _summarise(done, names)
    write_csv(folder / "comparison.csv", list(rows[0]), rows)
    text = [
        "# Comparison",
        f"{len(done)} of {len(runs)} runs have finished. A cell is the mean ± standard deviation "
        "over seeds, on the held-out images. K is the number of training images, but for CDTAP "
        "that for each class. GFLOPs are those of one encoder on one tile.",
    ]
    for title, columns in TABLES.items():
        if present := [name for name in columns if name in names]:
            text += [f"## {title}", _table(rows, present, costs=len(text) == 2)]
    text.append("![Accuracy against shots](comparison.png)")
    write_text(folder / "comparison.md", "\n\n".join(text) + "\n")
    _plot(folder / "comparison.png", rows, [name for name in PLOTTED if name in names])


def _summarise(runs: Sequence[Run], names: Sequence[str]) -> list[Row]:
    groups: dict[tuple[str, int], list[Run]] = {}
    for run in sorted(runs, key=lambda run: run.shots):
        groups.setdefault((run.method, run.shots), []).append(run)
    rows = []
    for (method, shots), group in groups.items():
        row: Row = {"method": method, "shots": shots, "seeds": len(group)}
        for name in names:
            values = [run.figures[name] for run in group if name in run.figures]
            row[name] = mean(values) if values else None
            if name not in COSTS:
                row[f"{name}_std"] = stdev(values) if len(values) > 1 else None
        rows.append(row)
    return rows


def _table(rows: Sequence[Row], names: Sequence[str], costs: bool) -> str:
    priced = COSTS if costs else {}
    titles = [re.sub("^(foreground|objects|regions)/", "", name) for name in names]
    titles = [title for title, _ in priced.values()] + [re.sub("[_/]", " ", t) for t in titles]
    lines = [["Method", "K", "Seeds", *titles], ["---"] + ["---:"] * (len(titles) + 2)]
    for row in rows:
        method = re.sub(r"([\\|<>\[\]`*_!])", r"\\\1", " ".join(row["method"].split()))
        cells = [method, str(row["shots"]), str(row["seeds"])]
        cells += [
            f"{row[name] / unit:.2f}" if row.get(name) is not None else ""
            for name, (_, unit) in priced.items()
        ]
        for name in names:
            figures = row[name], row[f"{name}_std"]
            cells.append(" ± ".join(f"{figure:.3f}" for figure in figures if figure is not None))
        lines.append(cells)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _plot(path: Path, rows: Sequence[Row], names: Sequence[str]) -> None:
    methods = list(dict.fromkeys(row["method"] for row in rows))
    with plot_grid(path, 1, max(1, len(names)), (4.4, 3.8)) as grid:
        for axes, name in zip(grid[0], names, strict=False):
            for index, method in enumerate(methods):
                own = [row for row in rows if row["method"] == method and row[name] is not None]
                axes.errorbar(
                    [row["shots"] for row in own],
                    [row[name] for row in own],
                    [row[f"{name}_std"] or 0 for row in own],
                    color=colormaps["tab10"](index % 10),
                    fmt=("o-", "s--", "^:")[index // 10 % 3],
                    capsize=3,
                    label=method,
                )
            ticks = sorted({row["shots"] for row in rows})
            axes.set(xlabel="Shots", ylabel=name.replace("/", " "), xticks=ticks)
            axes.spines[["top", "right"]].set_visible(False)
        grid[0, -1].legend(loc="upper left", bbox_to_anchor=(1, 1))
