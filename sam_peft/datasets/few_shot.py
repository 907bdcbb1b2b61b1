"""A user's labelled folder as an MMEngine data set, and the order in which training draws it."""

import copy
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import Compose
from mmengine.dist import get_dist_info, sync_random_seed
from torch.utils.data import Dataset, Sampler

from sam_peft.datasets.annotations import class_meta
from sam_peft.datasets.crops import RandomCrop
from sam_peft.datasets.packing import PackImage
from sam_peft.datasets.sample import draw_sample
from sam_peft.datasets.scale import WorkingScale, measure_scale
from sam_peft.datasets.warping import Pyramids
from sam_peft.errors import UserError
from sam_peft.formats.files import is_jpeg
from sam_peft.formats.folders import align, read_data
from sam_peft.formats.images import read_samples
from sam_peft.formats.levels import Levels, shared_levels
from sam_peft.formats.likeness import originals
from sam_peft.formats.records import Data, Record, Task, legend_from
from sam_peft.plural import counted
from sam_peft.registry import DATA_SAMPLERS, DATASETS, TRANSFORMS

_MOST_EXAMPLES, _EXAMPLE_OBJECTS = 10, 100
_EXAMPLE_PIXELS = 8e6, 24e6  # at the working scale: in any case, and to reach that many objects
_APART = 0.1  # of an image's width, between the middles of two classes
SYNTHETIC_NOTE = "The training images are a synthetic sample of drawn pods, not photographs."


def sample_folder() -> Path:
    """The drawn sample, which is made on first use."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return draw_sample(cache / "sam_peft" / "pods")


def split_name(data: Data, wanted: str) -> str:
    """`wanted` if the data has it; else the other held-out split; else the one that there is."""
    order = (wanted,) if wanted == "train" else (wanted, "test", "val", "train")
    for name in order:
        if data.splits.get(name):
            return name
    raise UserError(f"There are no {wanted} images: the splits are {', '.join(data.splits)}.")


def unseen(
    records: Sequence[Record], shown: Sequence[Record], kind: str
) -> tuple[list[Record], list[str]]:
    """`records` without copies of those `shown`, which would flatter a score; and a note of any."""
    first = originals(record.path for record in (*shown, *records))
    seen = {first[record.path] for record in shown}
    new = [record for record in records if first[record.path] not in seen]
    if len(new) == len(records):
        return new, []
    name = next(record.name for record in records if first[record.path] in seen)
    which = f"{counted(len(records) - len(new), 'image')}, such as {name}"
    return new, [f"Left out of the held-out score as copies of {kind} images: {which}."]


def check_shots(shots: int, records: Sequence[Record]) -> None:
    if not 1 <= shots <= len(records):
        raise UserError(f"--shots {shots}: there are {len(records)} labelled training images.")


def choose_shots(records: Sequence[Record], shots: int | None, seed: int) -> list[Record]:
    """`shots` images, chosen by the seed. A smaller choice is part of every larger one.

    Images that show a class not yet shown come first, so that few shots still cover the classes.
    """
    if shots is None:
        return list(records)
    check_shots(shots, records)
    shown: set[int] = set()
    first: list[int] = []
    rest: list[int] = []
    for index in np.random.default_rng(seed).permutation(len(records)):
        labels = {instance.label for instance in records[index].instances}
        (rest if labels <= shown else first).append(index)
        shown |= labels
    return [records[index] for index in sorted((first + rest)[:shots])]


@DATASETS.register_module()
class FewShotDataset(Dataset):
    """One split of a labelled folder, in any format that `sam-peft inspect` reads.

    Args:
        data_root: The folder or annotation file; None is the drawn sample.
        split: `train`, `val` or `test`.
        shots, seed: Use only this many images, chosen by this seed.
        max_shots: The same, but a smaller folder is used whole; `shots` overrides it.
        task, labels: As `--task` and `--labels`.
        held_out: Names of images to leave out, for cross-validation.
        scale: Arguments of `measure_scale`.
        legend: A trained model's legend, to which the classes are matched by name or value.
        background: Whether `metainfo` counts the background as class 0, as mmseg does.
        lazy_init: Read nothing; mmdet's `DetInferencer` only asks for a palette.
    """

    def __init__(
        self,
        data_root: str | None = None,
        pipeline: Sequence[dict[str, Any]] = (),
        split: str = "train",
        shots: int | None = None,
        max_shots: int | None = None,
        seed: int = 0,
        task: Task | None = None,
        labels: str | list[str] | None = None,
        held_out: Sequence[str] = (),
        scale: dict[str, Any] | None = None,
        legend: dict[str, Any] | None = None,
        background: bool = True,
        lazy_init: bool = False,
    ) -> None:
        self.metainfo: dict[str, Any] = {}
        if lazy_init:
            return
        self.root = data_root or sample_folder()
        self.notes = [] if data_root else [SYNTHETIC_NOTE]
        model = legend_from(legend) if legend else None
        self.data = read = read_data(self.root, model.task if model else task, labels, model)
        if model:
            self.data = align(read, model)
            self.notes += self.data.notes[len(read.notes) :]
        self.legend, self.split, self.seed = self.data.legend, split_name(self.data, split), seed
        records = self.data.splits[self.split]
        if shots is None and max_shots is not None:
            shots = min(max_shots, len(records))
        self.records = [r for r in choose_shots(records, shots, seed) if r.name not in held_out]
        self._scale = scale or {}
        self.pipeline = Compose([TRANSFORMS.build(step) for step in pipeline])
        self.metainfo = class_meta(self.legend, background)

    @cached_property
    def scale(self) -> WorkingScale:
        if not any(record.instances for record in self.records):
            raise UserError(f"{self.root}: nothing is labelled in the training images.")
        return measure_scale(self.records, self.legend, **self._scale)

    @cached_property
    def has_sides(self) -> bool:
        """Whether a class keeps to the left of another, so that a mirror might swap the two."""
        if self.legend.task != "regions":
            return False
        gaps = defaultdict(list)
        for record in self.records:
            places = {one.label: one.mask.box[0] + one.mask.box[2] for one in record.instances}
            for a, b in itertools.permutations(places, 2):
                gaps[a, b].append((places[b] - places[a]) / 2 / record.shape[1])
        return any(2 * len(own) > len(self) and min(own) > _APART for own in gaps.values())

    @cached_property
    def levels(self) -> Levels | None:
        shown = [r.path for r in self.records if r.instances and not is_jpeg(r.path)]
        return shared_levels(map(read_samples, shown[:: len(shown) // _MOST_EXAMPLES + 1]))

    @cached_property
    def pyramids(self) -> Pyramids:
        return Pyramids(self.levels)

    @cached_property
    def shares(self) -> np.ndarray:
        """How often to draw each image: more with more objects, but not in proportion."""
        weights = np.sqrt([len(record.instances) + 1 for record in self.records])
        return weights / weights.sum()

    @cached_property
    def _by_scale(self) -> list["FewShotDataset"]:
        """The same images for each scale at which classes are sought, with those classes alone.

        Where crops at the two scales can look alike, both keep all classes, or they would disagree.
        """
        scored = any(isinstance(step, PackImage) for step in self.pipeline.transforms)
        if scored or not self._scale.get("small_size") or not (close := self.scale.close_classes):
            return [self]
        views, (least, most) = [], RandomCrop.zoom
        for near, scale in (False, self.scale), (True, self.scale.at_closer()):
            view = copy.copy(self)
            if self.scale.closer > most / least:
                view.records = [
                    replace(r, instances=[i for i in r.instances if (i.label in close) == near])
                    for r in self.records
                ]
            view.scale = scale
            view.pyramids, view.shares = self.pyramids, self.shares
            views.append(view)
        return views

    def examples(self) -> list[Record]:
        """A few of the images, for checks that must not take longer than the training.

        Sparse images get more time, since a threshold set on a dozen objects is mostly chance.
        """
        pixels = np.mean([np.prod(self.scale.shape(record.shape)) for record in self.records])
        pixels *= 1 + self.scale.closer**2 * (self.scale.closer > 1)
        count, most = (max(1, int(budget / pixels)) for budget in _EXAMPLE_PIXELS)
        if self.legend.task == "objects":
            objects = np.mean([len(record.instances) for record in self.records])
            count = int(np.clip(np.ceil(_EXAMPLE_OBJECTS / objects), count, most))
        return choose_shots(self.records, min(count, len(self.records), _MOST_EXAMPLES), self.seed)

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, key: int | tuple[int, int]) -> dict[str, Any]:
        """`key` is an image's index, or that and the seed of its augmentation."""
        index, seed = key if isinstance(key, tuple) else (key, np.random.randint(1 << 31))
        view = self._by_scale[seed % len(self._by_scale)]
        record = view.records[index]
        return self.pipeline(
            {
                "record": record,
                "img_id": index,
                "img_path": str(record.path),
                "dataset": view,
                "rng": np.random.default_rng(seed),
            }
        )


@DATA_SAMPLERS.register_module()
class DrawSampler(Sampler):
    """Endless (image, seed) draws. Each depends on the run's seed and its own number alone."""

    def __init__(self, dataset: FewShotDataset, seed: int | None = None) -> None:
        self.dataset = dataset
        self.seed = sync_random_seed() if seed is None else seed

    def __iter__(self) -> Iterator[tuple[int, int]]:
        edges = self.dataset.shares.cumsum()[:-1]
        start = np.random.default_rng(self.seed).random()
        for draw in itertools.count(*get_dist_info()):
            # Steps of the golden ratio visit the images evenly, which chance does not.
            place = (start + draw * 0.6180339887498949) % 1
            yield int(np.searchsorted(edges, place)), self.seed << 32 | draw

    def __len__(self) -> int:
        return len(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        """There are no epochs; MMEngine's loops call this."""
