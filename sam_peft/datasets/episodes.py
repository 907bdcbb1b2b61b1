"""Training episodes: an augmented query view, and other views that say what to find in it."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from mmseg.structures import SegDataSample

from sam_peft.datasets.few_shot import FewShotDataset, check_shots
from sam_peft.errors import UserError
from sam_peft.formats.folders import align
from sam_peft.formats.images import read_image
from sam_peft.formats.mask import paint
from sam_peft.formats.records import Legend, Record
from sam_peft.registry import DATASETS

ONE_WAY = Legend("regions", ("target",), (255,))
_FAIR_SHARE = 0.05  # a good example has at least this share of both the class and the rest
_MOST_SUPPORT_IMAGES = 20
_MOST_BANKED_IMAGES = 256
_MOST_EMPTY = 0.5  # the share of queries from images with nothing labelled
_LEAST_BANKED = 0.25  # of an even share of the bank, for a class that few images show
_WINDOW = 16  # the episodes over which the threshold of difference runs


class Labelled(NamedTuple):
    """A whole RGB image and its labels."""

    image: np.ndarray
    record: Record


@dataclass(frozen=True, eq=False)
class View:
    """An augmented BGR `image` (3, H, W). `key` names a view that will be drawn again."""

    key: Hashable | None
    image: torch.Tensor
    record: Record
    thumbnail: np.ndarray


@dataclass
class Episode:
    """`supports` has the views that show each of the classes to be found in `query`."""

    query: View
    supports: dict[int, list[View]]


def two_sides(record: Record, label: int) -> np.ndarray:
    """(2, H, W): the pixels of a class, and those known not to be of it."""
    own = [instance.mask for instance in record.instances if instance.label == label]
    sides = paint(
        own + record.ignore, [1] * len(own) + [2] * len(record.ignore), record.shape, "u1"
    )
    return np.stack([sides == 1, sides == 0])


def class_shares(records: Sequence[Record], classes: int) -> np.ndarray:
    """(classes, images): the share of each image's labelled pixels that each class covers."""
    shares = np.zeros((classes, len(records)))
    for index, record in enumerate(records):
        known = max(1, math.prod(record.shape) - sum(mask.area for mask in record.ignore))
        for instance in record.instances:
            shares[instance.label, index] += instance.mask.area / known
    return shares


def choose_supports(shares: np.ndarray, shots: int, seed: int) -> list[list[int]]:
    """Up to `shots` images that show each class, by the seed, fair ones first, full ones last."""
    rng, chosen = np.random.default_rng(seed), []
    for own in shares:
        order = rng.permutation(len(own))
        order = order[own[order] > 0]
        poor = np.minimum(own[order], 1 - own[order]) < _FAIR_SHARE
        chosen.append(order[np.lexsort((poor, own[order] >= 1))][:shots].tolist())
    return chosen


def _only(legend: Legend, names: Sequence[str]) -> Legend:
    if unknown := set(names) - set(legend.classes):
        raise UserError(f"No class {min(unknown)}: the data has {', '.join(legend.classes)}.")
    return Legend("regions", tuple(names), tuple(range(1, len(names) + 1)))


@DATASETS.register_module()
class EpisodeDataset(FewShotDataset):
    """Episodes from a labelled folder. Each depends on its seed alone, so a run resumes exactly.

    Args:
        shots: Use only this many images for each class, chosen by the seed.
        classes: Train on these classes alone; the others become background.
        views: The size of the bank of augmented views from which episodes are formed. The model
            encodes each once. With None every view is new.
        ways: The most classes in an episode.
        support_views: The most support views of a class in an episode.
        redraws: How often a support view that is too like the query is drawn again.
        score_held_out: Whether the run ends by scoring the folder's held-out split.
    """

    def __init__(
        self,
        shots: int | None = None,
        classes: Sequence[str] | None = None,
        views: int | None = 128,
        ways: int = 5,
        support_views: int = 4,
        redraws: int = 3,
        score_held_out: bool = True,
        **folder: Any,
    ) -> None:
        super().__init__(**folder)
        if classes:
            self.data = align(self.data, _only(self.legend, classes))
            self.legend, kept = self.data.legend, {record.name for record in self.records}
            self.records = [r for r in self.data.splits[self.split] if r.name in kept]
        if shots is not None:
            self._keep_shots(shots, folder.get("held_out", ()))
        elif views and len(self.records) > max(views, _MOST_BANKED_IMAGES):
            self._keep_some(max(views, _MOST_BANKED_IMAGES))
        self._coverage = class_shares(self.records, len(self.legend.classes))
        self.showing = [np.flatnonzero(own) for own in self._coverage]
        self._empty = np.flatnonzero(~self._coverage.any(0))
        if shots is None:
            chosen = choose_supports(self._coverage, _MOST_SUPPORT_IMAGES, self.seed)
            self.supports = [{self.records[index].name for index in own} for own in chosen]
        if not score_held_out:
            self.data = replace(self.data, splits={self.split: self.data.splits[self.split]})
        self.views, self.ways = views, ways
        self.support_views, self.redraws = support_views, redraws
        self._bank: dict[tuple[int, int], View] = {}
        self._differences: dict[int, float] = {}

    def _keep_shots(self, shots: int, held_out: Sequence[str]) -> None:
        records = self.data.splits[self.split]
        check_shots(shots, records)
        chosen = choose_supports(class_shares(records, len(self.legend.classes)), shots, self.seed)
        self.supports = [{records[index].name for index in own} for own in chosen]
        names = set().union(*self.supports) - set(held_out)
        self.records = [record for record in records if record.name in names]
        self.notes.append(f"Images trained on: {shots} for each class, {len(names)} in all.")

    def _keep_some(self, room: int) -> None:
        """As many images for each class, and empty ones in their own proportion up to half."""
        shares = class_shares(self.records, len(self.legend.classes))
        empty = np.random.default_rng(self.seed).permutation(np.flatnonzero(~shares.any(0)))
        empty = empty[: math.ceil(room * min(_MOST_EMPTY, len(empty) / len(self.records)))]
        shown = choose_supports(shares, max(1, (room - len(empty)) // len(shares)), self.seed)
        kept = sorted(set(empty).union(*shown))
        self.notes.append(
            f"The bank of views has no room for all {len(self.records)} images, so {len(kept)} are "
            "trained on. For all, add --cfg-options train_dataloader.dataset.views=None."
        )
        self.records = [self.records[index] for index in kept]

    def support_images(self) -> Iterator[tuple[Labelled, set[int]]]:
        """The images that the trained model keeps as its support, each with its classes."""
        wanted: list[set[int]] = [set() for _ in self.records]
        for label, (names, own) in enumerate(zip(self.supports, self._coverage, strict=True)):
            chosen = [i for i, record in enumerate(self.records) if record.name in names]
            chosen = chosen or self.showing[label][: len(names)].tolist()  # a fold held them out
            # Where those show no background, the image with the least of the class does.
            for index in chosen if (own[chosen] < 1).any() else [*chosen, int(own.argmin())]:
                wanted[index].add(label)
        for record, labels in zip(self.records, wanted, strict=True):
            if labels:
                yield Labelled(read_image(record.path, self.levels), record), labels

    @cached_property
    def _labels(self) -> list[int]:
        return [label for label, images in enumerate(self.showing) if len(images)]

    def some_views(self, count: int = 32) -> Iterator[View]:
        """Views spread over the images."""
        order = np.random.default_rng(self.seed).permutation(len(self.records))
        for draw in range(count):
            variant, at = divmod(draw, len(order))
            yield self._view(int(order[at]), variant % self._variants)

    @property
    def _variants(self) -> int:
        return max(1, self.views // len(self.records)) if self.views else 1 << 31

    def _view(self, index: int, variant: int) -> View:
        if (index, variant) in self._bank:
            return self._bank[index, variant]
        results = super().__getitem__((index, hash((self.seed, index, variant)) % (1 << 63)))
        thumbnail = cv2.resize(results["img"], (16, 16), interpolation=cv2.INTER_AREA)
        image = torch.from_numpy(results["img"]).movedim(2, 0)
        key = (index, variant) if self.views else None
        view = View(key, image, results["record"], thumbnail.astype(np.float32))
        if key:
            self._bank[key] = view
        return view

    def _draw(self, label: int, rng: np.random.Generator) -> View:
        """A view that shows the class, if a few tries find one."""
        images, least = self.showing[label], _LEAST_BANKED * (self.views or 0) / len(self._labels)
        variants = max(self._variants, int(least / len(images)))
        for _ in range(8):
            view = self._view(int(rng.choice(images)), int(rng.integers(variants)))
            if any(instance.label == label for instance in view.record.instances):
                break
        return view

    def _start(self, seed: int) -> tuple[np.random.Generator, int, View, View]:
        """An episode's generator, first class, query and first candidate for the support."""
        rng = np.random.default_rng(seed)
        label = int(rng.choice(self._labels))
        query, candidate = self._draw(label, rng), self._draw(label, rng)
        self._differences[seed] = difference(query, candidate)
        empty = min(_MOST_EMPTY, len(self._empty) / len(self.records))
        if empty and rng.random() < empty:
            query = self._view(int(rng.choice(self._empty)), int(rng.integers(self._variants)))
        return rng, label, query, candidate

    def threshold(self, seed: int) -> float:
        """The running median of the differences of the last episodes' first pairs.

        `DrawSampler` numbers its seeds in order, so a resumed run can work them out again.
        """
        recent = range(max(0, seed - _WINDOW), seed + 1)
        for earlier in recent:
            if earlier not in self._differences:
                self._start(earlier)
        self._differences = {earlier: self._differences[earlier] for earlier in recent}
        return float(np.median(list(self._differences.values())))

    def __getitem__(self, key: int | tuple[int, int]) -> dict[str, Any]:
        seed = key[1] if isinstance(key, tuple) else key
        rng, first, query, candidate = self._start(seed)
        threshold = self.threshold(seed) if self.redraws else 0

        def unlike_query(label: int, view: View) -> View:
            for _ in range(self.redraws):
                if difference(query, view) > threshold:
                    break
                view = self._draw(label, rng)
            return view

        shown = {instance.label for instance in query.record.instances}
        others = sorted(rng.permutation(self._labels).tolist(), key=lambda c: c not in shown)
        supports = {}
        for label in list(dict.fromkeys([first, *others]))[: self.ways]:
            views = [candidate] if label == first else []
            views += [self._draw(label, rng) for _ in range(self.support_views - len(views))]
            supports[label] = [unlike_query(label, view) for view in views]
        sample = SegDataSample(metainfo={"img_shape": query.record.shape})
        sample.episode = Episode(query, supports)
        return {"inputs": query.image, "data_samples": sample}


def difference(first: View, second: View) -> float:
    """How unlike two views look: the mean absolute difference of their thumbnails."""
    return float(np.abs(first.thumbnail - second.thumbnail).mean())
