"""The two-stage model of the DSGA paper: foreground first, then a mask for each prompt."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from sam_peft.datasets.scale import typical_size
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Record
from sam_peft.inference.result import Result
from sam_peft.models.heads.instance import Features, to_mask
from sam_peft.models.heads.suppression import group_pieces, union
from sam_peft.models.sam.decoder import STRIDE
from sam_peft.models.segmentors.base import Segmentor, as_bytes, probability, unpadded
from sam_peft.registry import MODELS, build_part


@MODELS.register_module()
class AdaptedSAM(Segmentor):
    """Segments objects, or regions with the foreground head alone.

    Args:
        foreground_head, instance_head: Configs of the heads.
        fusion: The config of the fused features that both heads add to their mask features.
        separate_backbones: Give the instance head a second encoder with its own adapters.
        score_threshold: The least score of an object.
        threshold_range: If given, training ends by choosing that threshold from this range.
        second_look: If the size of an image's objects over the typical one's is outside this range,
            the image is segmented again at the scale that makes them typical.
    """

    score_threshold: Tensor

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
        **base: Any,
    ) -> None:
        super().__init__(backbone, **base)
        weights, objects = self.backbone.weights, self.legend.task == "objects"
        self.instance_head = build_part(instance_head, weights=weights) if objects else None
        self.instance_backbone = build_part(backbone) if objects and separate_backbones else None
        self.foreground_head = build_part(
            foreground_head,
            weights=weights,
            classes=len(self.legend.classes),
            centres=self.instance_head is not None and self.instance_head.sampler.needs_centres,
        )
        widths = {"dim": self.backbone.dim, "embedding_dim": self.backbone.embedding_dim}
        self.fusion = build_part(fusion, **widths) if fusion else None
        self.threshold_range, self.second_look = threshold_range, second_look
        self.register_buffer("score_threshold", torch.tensor(score_threshold))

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

    def encode_tiles(self, tiles: Tensor) -> list[Tensor]:
        return self.encode(self.data_preprocessor.normalise(tiles))

    def loss(self, pixels: Tensor, samples: Sequence[Any]) -> dict[str, Tensor]:
        logits, *features = self.encode(pixels)
        targets = torch.stack([sample.maps for sample in samples])
        valid = torch.stack([sample.valid for sample in samples])
        losses = self.foreground_head.loss(logits, targets, valid)
        if self.instance_head is not None:
            images = [Features(*(f[i].movedim(0, 2) for f in features)) for i in range(len(pixels))]
            chances = logits.detach().sigmoid().movedim(1, 3).cpu().numpy()
            size = self.scale.size * self.scale.factor
            proposals = [self._prompts(maps, size)[0] for maps in chances]
            losses |= self.instance_head.loss(images, samples, proposals)
        return losses

    def _prompts(self, chances: np.ndarray, size: float) -> tuple[np.ndarray, np.ndarray]:
        assert self.instance_head is not None
        foreground = chances[..., : len(self.legend.classes)].max(2)
        return self.instance_head.sampler(foreground, np.ascontiguousarray(chances[..., -1]), size)

    def _segment(self, image: np.ndarray, scale: float | None) -> Result:
        if self.instance_head is None:
            resized = self.resized(image, scale)
            (logits,) = self.tiling.blend(resized, self.encode_tiles)
            return self.regions(unpadded(logits, resized), image.shape[:2])

        result = self._candidates(image, scale or 1)
        threshold = self.score_threshold.item()
        close = sum(max(0, 1 - abs(one.score - threshold) / 0.2) for one in result.instances)
        found = [one for one in result.instances if one.score >= threshold]
        return replace(result, instances=found, doubt=close / (result.count + 1))

    @torch.no_grad()
    def calibrate(self, examples: Iterable[tuple[np.ndarray, Record]]) -> None:
        """Move the score threshold, within `threshold_range`, to where the count is unbiased."""
        if self.instance_head is None or self.threshold_range is None:
            return
        scores, true = [], 0
        for image, record in examples:
            with self.autocast():
                found = self._candidates(image, 1).instances
            ignored = [sum(map(one.mask.overlap, record.ignore)) / one.mask.area for one in found]
            scores += [one.score for one, share in zip(found, ignored, strict=True) if share < 0.5]
            true += len(record.instances)
        choices = np.linspace(*self.threshold_range, 41)
        bias = np.abs((np.array(scores)[:, None] >= choices).sum(0) - true)
        # Few objects are weak evidence: of thresholds that are about as good, the middle one wins.
        self.score_threshold.fill_(choices[(bias + 30 * np.abs(choices - choices.mean())).argmin()])

    def _candidates(self, image: np.ndarray, scale: float) -> Result:
        """Objects down to a low score, from the scale that suits the image."""
        result = self._look(image, scale)
        trained, size = self.scale, _size_of(result)
        if size is None or trained.side:
            return result
        if (
            self.second_look
            and not self.second_look[0] < size * scale / trained.size < self.second_look[1]
        ):
            result = self._look(image, float(np.clip(trained.size / size, scale / 8, scale * 2)))
            size = _size_of(result) or size
        if not trained.smallest / 1.5 < size * scale < trained.largest * 1.5:
            result.suggested_scale = float(f"{trained.size / size:.2g}")
        return result

    def _look(self, image: np.ndarray, scale: float) -> Result:
        """The objects that one pass at one scale finds."""
        assert self.instance_head is not None
        shape, resized = image.shape[:2], self.resized(image, scale)
        zoom = resized.shape[1] / shape[1], resized.shape[0] / shape[0]
        logits, *features = self.tiling.blend(resized, self.encode_tiles)
        chances = probability(unpadded(logits, resized))
        points, heights = self._prompts(chances, self.scale.size * np.mean(self.scale.zoom(shape)))
        least = min(0.25, self.score_threshold.item())

        whole, pieces, windows = [], [], []
        for decoded in self.instance_head.predict(Features(*features), points):
            score = float(np.sqrt(decoded.quality * heights[decoded.prompt]))
            if score < least or not (mask := to_mask(decoded, zoom, shape)).area:
                continue
            if decoded.cut:
                pieces.append(Instance(mask, 0, score))
                windows.append(tuple(np.divide(decoded.window, zoom * 2).round().astype(int)))
            else:
                whole.append(Instance(mask, 0, score))
        for group in group_pieces([piece.mask for piece in pieces], windows):
            mask = union([pieces[index].mask for index in group])
            whole.append(Instance(mask, 0, max(pieces[index].score for index in group)))

        whole.sort(key=lambda instance: -instance.score)
        kept = [whole[i] for i in self.instance_head.suppression([one.mask for one in whole])]
        classes = chances[..., : len(self.legend.classes)]
        instances = [replace(one, label=_vote(one.mask, classes, zoom)) for one in kept]
        return Result(self.legend, shape, instances, as_bytes(classes.max(2)))


def _size_of(result: Result) -> float | None:
    """The typical root area of the objects that are likely to be real."""
    areas = [one.mask.area for one in result.instances if one.score > 0.5]
    return typical_size(areas) if areas else None


def _vote(mask: Mask, chances: np.ndarray, zoom: tuple[float, float]) -> int:
    """The class whose map (h, w, classes) is highest over the mask."""
    if chances.shape[2] == 1:
        return 0
    left, top, right, bottom = np.multiply(mask.box, zoom * 2) / STRIDE
    top, left = min(int(top), len(chances) - 1), min(int(left), chances.shape[1] - 1)
    cells = chances[top : int(bottom) + 1, left : int(right) + 1]
    share = cv2.resize(mask.crop.astype(np.float32), cells.shape[1::-1], None, 0, 0, cv2.INTER_AREA)
    return int(np.einsum("hw,hwc->c", share, cells).argmax())
