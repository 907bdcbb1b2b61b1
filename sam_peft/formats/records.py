"""The record type that every reader gives and every writer takes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from sam_peft.formats.mask import Mask

Task = Literal["objects", "regions"]


@dataclass(frozen=True)
class Instance:
    """One object or, for regions, all the pixels of one class. The mask is never empty."""

    mask: Mask
    label: int = 0
    score: float = 1.0


@dataclass(frozen=True)
class Legend:
    """What the labels of a data set or a model mean.

    `classes` never holds the background: `Instance.label` indexes it. For regions, `values` has
    each class's value in mask images (a number, or an RGB colour), and `background` the value of
    pixels in no class, or None where the classes cover every pixel, as in land cover.
    """

    task: Task
    classes: tuple[str, ...]
    values: tuple[int | tuple[int, int, int], ...] = ()
    background: int | tuple[int, int, int] | None = 0


def legend_from(fields: dict[str, Any]) -> Legend:
    """The legend whose fields a config or JSON holds, with lists for tuples."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value

    return Legend(**{name: frozen(value) for name, value in fields.items()})


@dataclass
class Record:
    """One labelled image, upright. `name` is unique in its set, with forward slashes."""

    path: Path
    name: str
    shape: tuple[int, int]
    instances: list[Instance] = field(default_factory=list)
    ignore: list[Mask] = field(default_factory=list)


@dataclass
class Data:
    """A user's folder as read: its splits (`train`, `val`, `test`) share one legend.

    A folder without splits has `train` alone. `notes` are lines for the log: the format, why this
    task, and all that was left out.
    """

    legend: Legend
    splits: dict[str, list[Record]]
    notes: list[str] = field(default_factory=list)
