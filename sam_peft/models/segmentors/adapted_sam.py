"""The two-stage model of the DSGA paper: foreground first, then a mask for each prompt."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sam_peft.datasets.scale import WorkingScale
from sam_peft.formats.records import Instance, Record
from sam_peft.inference.finder import Finder, ObjectStage
from sam_peft.inference.result import Result
from sam_peft.inference.specks import least_share
from sam_peft.models.heads.prompts import sample_prompts
from sam_peft.models.heads.windows import Features
from sam_peft.models.sam.graphs import replayed
from sam_peft.models.segmentors.base import Segmentor
from sam_peft.registry import MODELS, build_part


@MODELS.register_module()
class AdaptedSAM(Segmentor):
    """Segments objects, or regions with the foreground head alone.

    Args:
        foreground_head, instance_head: Configs of the heads.
        fusion: The config of the fused features that both heads read beside SAM's mask features.
        separate_backbones: Give the instance head a second encoder with its own adapters.
        score_threshold: The least score of an object.
        threshold_range: If given, training ends by choosing that threshold from this range.
        threshold_prior: That choice where the training images' counts leave it open.
        second_look: If the size of an image's objects over the typical one's is outside this range,
            the image is segmented again at the scale that makes them typical.
        glance: The scale of the first look where the training images differ much in that size. A
            second look is then likely, and the first need not be as fine.
        specks: A find is doubted if its area is under this share of the smallest labelled
            object's, each taken relative to the others in its image.
        consensus: How much a score gains where several prompts give one mask; see `join_sightings`.
    """

    score_threshold: Tensor
    speck_share: Tensor
    class_sizes: Tensor
    closer_scale: Tensor

    def __init__(
        self,
        backbone: dict[str, Any],
        foreground_head: dict[str, Any],
        instance_head: dict[str, Any],
        fusion: dict[str, Any] | None = None,
        separate_backbones: bool = False,
        score_threshold: float = 0.5,
        threshold_range: tuple[float, float] | None = None,
        second_look: tuple[float, float] | None = None,
        glance: float = 1.0,
        specks: float = 0.0,
        consensus: float = 0.0,
        threshold_prior: float = 0.5,
        **base: Any,
    ) -> None:
        super().__init__(backbone, **base)
        weights, objects = self.backbone.weights, self.legend.task == "objects"
        self.instance_head = (
            build_part(instance_head, weights=weights, detail=bool(fusion)) if objects else None
        )
        self.instance_backbone = build_part(backbone) if objects and separate_backbones else None
        self.foreground_head = build_part(
            foreground_head,
            weights=weights,
            classes=len(self.legend.classes),
            centres=self.instance_head is not None and self.instance_head.sampler.needs_centres,
        )
        widths = {"dim": self.backbone.dim, "embedding_dim": self.backbone.embedding_dim}
        self.fusion = build_part(fusion, **widths) if fusion else None
        self.threshold_range, self.second_look, self.glance = threshold_range, second_look, glance
        self.register_buffer("score_threshold", torch.tensor(score_threshold))
        self.specks, self.consensus, self.threshold_prior = specks, consensus, threshold_prior
        self.register_buffer("speck_share", torch.zeros(()))
        self.register_buffer("class_sizes", torch.ones(len(self.legend.classes)))
        self.register_buffer("closer_scale", torch.ones(()))

    @property
    def scale(self) -> WorkingScale:
        classes = tuple(self.class_sizes.tolist())
        return replace(super().scale, classes=classes, closer=self.closer_scale.item())

    def prepare(self, dataset: Any) -> None:
        super().prepare(dataset)
        self.speck_share.fill_(self.specks * least_share(dataset.records))
        self.class_sizes.copy_(torch.tensor(dataset.scale.classes or 1.0))
        self.closer_scale.fill_(dataset.scale.closer)

    def _load_from_state_dict(self, state: dict, prefix: str, *arguments: Any) -> None:
        state.setdefault(f"{prefix}speck_share", torch.zeros(()))  # optional in format 1
        state.setdefault(f"{prefix}class_sizes", torch.ones_like(self.class_sizes))
        state.setdefault(f"{prefix}closer_scale", torch.ones(()))
        super()._load_from_state_dict(state, prefix, *arguments)

    def encode(self, pixels: Tensor) -> list[Tensor]:
        """The foreground head's logits, then what the instance head reads: embedding and detail."""
        *levels, embedding = self.backbone(pixels)
        detail = [] if self.fusion is None else [self.fusion(pixels, levels[0], embedding)]
        logits = self.foreground_head(embedding, *detail)
        if self.instance_head is None:
            return [logits]
        if self.instance_backbone is not None:
            embedding = self.instance_backbone(pixels)[-1]
        return [logits, embedding, *detail]

    def encode_tiles(self, tiles: Tensor) -> Sequence[Tensor]:
        pixels = self.data_preprocessor.normalise(tiles)
        return replayed(self, self.encode, pixels, multiple=self._tiling.batch)

    def loss(self, pixels: Tensor, samples: Sequence[Any]) -> dict[str, Tensor]:
        logits, *features = replayed(self, self.encode, pixels)
        targets = torch.stack([sample.maps for sample in samples])
        valid = torch.stack([sample.valid for sample in samples])
        losses = self.foreground_head.loss(logits, targets, valid)
        if self.instance_head is not None:
            images = [Features(*(f[i].movedim(0, 2) for f in features)) for i in range(len(pixels))]
            chances = logits.detach().sigmoid().movedim(1, 3).cpu().numpy()
            size = self.scale.working_size
            proposals = [
                sample_prompts(self.instance_head.sampler, maps, len(self.legend.classes), size)[0]
                for maps in chances
            ]
            losses |= self.instance_head.loss(images, samples, proposals, size)
        return losses

    def finder(self) -> Finder:
        head, objects = self.instance_head, None
        if head is not None:
            windows = head.windows_for(self.scale.working_size)
            parts = head.decode, head.sampler, head.suppression, windows
            threshold, speck_share = self.score_threshold.item(), self.speck_share.item()
            looks = self.second_look, self.glance
            objects = ObjectStage(*parts, threshold, *looks, speck_share, self.consensus)
        return Finder(self.legend, self.scale, self.tiling, self.encode_tiles, objects)

    def _segment(self, image: np.ndarray, scale: float | None) -> Result:
        return self.finder().segment(image, scale)

    @torch.no_grad()
    def calibrate(self, examples: Iterable[tuple[np.ndarray, Record]]) -> list[Result]:
        """Move the score threshold, within `threshold_range`, to where the count is unbiased."""
        if self.instance_head is None or self.threshold_range is None:
            return []
        looks, scores, true = [], [], 0
        for image, record in examples:
            with self.at_speed():
                looks.append(self.finder().candidates(image))
            scores += [one.score for one in _not_ignored(looks[-1].instances, record)]
            true += len(_not_ignored(record.instances, record))
        chosen = unbiased_threshold(scores, true, *self.threshold_range, self.threshold_prior)
        self.score_threshold.fill_(chosen)
        return list(map(self.finder().choose, looks))


def _not_ignored(objects: Sequence[Instance], record: Record) -> list[Instance]:
    return [one for one in objects if 2 * sum(map(one.mask.overlap, record.ignore)) < one.mask.area]


def unbiased_threshold(
    scores: Sequence[float], true: int, low: float, high: float, prior: float = 0.5
) -> float:
    """The threshold that keeps about `true` of the training images' scores, with a margin.

    New images score a little lower, and not quite alike. So a threshold is judged by the miscounts
    all round it, which also keeps one unlabelled object from pulling it up among the true scores.
    """
    choices = np.linspace(low, high, 81)
    nearby = choices[:, None] + np.linspace(-0.08, 0.08, 17)
    kept = len(scores) - np.searchsorted(0.95 * np.sort(scores), nearby)
    return float(choices[(np.abs(kept - true).mean(1) + 2 * np.abs(choices - prior)).argmin()])
