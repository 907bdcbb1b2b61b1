"""The model of the TAVP paper: a support set says what to segment in a query."""

from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any, TypeVar

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sam_peft.datasets.episodes import ONE_WAY, Labelled, View, two_sides
from sam_peft.datasets.scale import WorkingScale
from sam_peft.errors import UserError
from sam_peft.formats.records import Legend
from sam_peft.inference.maps import unpadded
from sam_peft.inference.result import Result
from sam_peft.models.cdtap.decoder import PromptedDecoder
from sam_peft.models.cdtap.prototypes import Example, Support, as_tokens, describe, gather
from sam_peft.models.sam.decoder import STRIDE
from sam_peft.models.segmentors.base import Segmentor
from sam_peft.registry import MODELS, build_part

_Value = TypeVar("_Value")
_CLASSES_AT_ONCE = 8
_KEPT_POSITIONS = 32768  # over all classes: this bounds the adapter file
_ABSENT = -20.0  # the logit of a class that no support image shows


@MODELS.register_module()
class TAVP(Segmentor):
    """Segments regions, each class against the rest.

    Args:
        cnn: The config of the frozen CNN; see `WhitenedLevels`, which also explains `widths`.
        auto_prompt: The config of the CDTAP branch. With None there is no CNN and no support.
        fusion: The config of the fused features. With None there is no high-level token either.
        mask_loss, prompt_loss: The configs of equations 6 and 7.
        positions: How many support positions of each class take part in cycle matching.
    """

    def __init__(
        self,
        backbone: dict[str, Any],
        cnn: dict[str, Any],
        auto_prompt: dict[str, Any] | None,
        fusion: dict[str, Any] | None,
        mask_loss: dict[str, Any],
        prompt_loss: dict[str, Any],
        widths: Sequence[int] = (64, 128, 192),
        positions: int = 392,
        **base: Any,
    ) -> None:
        super().__init__(backbone, **base)
        if self.legend.task != "regions":
            raise UserError("CDTAP segments regions. For objects, leave out --config.")
        if not auto_prompt and not fusion:
            raise UserError("TAVP needs `auto_prompt` or `fusion`: with neither, nothing learns.")
        dim, embedding_dim = self.backbone.dim, self.backbone.embedding_dim
        self.fusion = build_part(fusion, dim=dim, embedding_dim=embedding_dim) if fusion else None
        self.levels: Any = None
        self.auto_prompt: Any = None
        tokens, dense_dim = len(self.legend.classes), 0
        if auto_prompt:
            self.levels = build_part({"type": "WhitenedLevels"}, cnn=cnn, widths=widths)
            sizes = {"widths": self.levels.widths, "embedding_dim": embedding_dim}
            self.auto_prompt = build_part(auto_prompt, **sizes)
            tokens, dense_dim = int(bool(fusion)), self.auto_prompt.dim
        self.head = PromptedDecoder(self.backbone.weights, tokens, dense_dim)
        self.mask_loss, self.prompt_loss = build_part(mask_loss), build_part(prompt_loss)
        self.positions = positions
        for name in Support._fields:
            self.register_buffer(f"support_{name}", torch.zeros(0))
        self._bank: dict[Hashable, Any] = {}

    @property
    def support(self) -> Support:
        return Support(*(self.get_buffer(f"support_{name}") for name in Support._fields))

    def _keep(self, support: Iterable[Tensor]) -> None:
        for name, tensor in zip(Support._fields, support, strict=True):
            setattr(self, f"support_{name}", tensor.to(self.working_scale.device))

    def prepare(self, dataset: Any) -> None:
        super().prepare(dataset)
        if self.levels is None:
            return
        if not self.levels.fitted:  # a model that goes on from another keeps that one's axes
            with self.autocast():
                self.levels.fit(map(self._pixels, dataset.some_views()))
        self._keep(self.encode_support(dataset.support_images(), self.legend, self.scale))

    def use_support(
        self, images: Iterable[tuple[Labelled, Container[int]]], legend: Legend, scale: WorkingScale
    ) -> None:
        """From now on segment the classes of `legend`, as `images` show them."""
        self._keep(self.encode_support(images, legend, scale))
        self.working_scale.copy_(torch.tensor(astuple(scale)))
        self.legend = legend

    @torch.no_grad()
    def encode_support(
        self, images: Iterable[tuple[Labelled, Container[int]]], legend: Legend, scale: WorkingScale
    ) -> Support:
        """Encode each image once, for the classes that come with it."""
        if self.levels is None:
            raise UserError("This model was trained without the CDTAP branch: it takes no support.")
        classes: list[list[Example]] = [[] for _ in legend.classes]
        for (image, record), labels in images:
            resized = self.tiling.resize(image, scale.shape(image.shape, None))
            with self.autocast():
                maps = self.tiling.blend(resized, self._levels_of_tiles)
            levels = [level.movedim(2, 0) for level in maps]
            tokens = as_tokens(levels)
            h, w = resized.shape[:2]
            padding = 0, max(0, self.tiling.size - w), 0, max(0, self.tiling.size - h)
            for label in filter(labels.__contains__, range(len(classes))):
                sides = [_shrunk(side, (h, w)) for side in two_sides(record, label)]
                masks = F.pad(torch.stack(sides), padding).to(tokens.device)
                classes[label].append(describe(levels, masks, tokens))
        support = gather(classes, min(self.positions, _KEPT_POSITIONS // len(classes)))
        for name, (_, background) in zip(legend.classes, support.prototypes, strict=True):
            if not background.any():
                raise UserError(
                    f"{record.path}: {name} fills all of its support images. "
                    "Add an image that also shows something else."
                )
        return support

    def _levels_of_tiles(self, tiles: Tensor) -> list[Tensor]:
        return self.levels(self.data_preprocessor.normalise(tiles))

    def _pixels(self, view: View) -> Tensor:
        (image,) = self.data_preprocessor({"inputs": [view.image]})["inputs"]
        return self.data_preprocessor.normalise(image[None])

    def _once(self, view: View, what: Hashable, compute: Callable[[], _Value]) -> _Value:
        """What frozen parts make of a view that will come again is computed only once."""
        if view.key is None:
            return compute()
        if (view.key, what) not in self._bank:
            self._bank[view.key, what] = compute()
        return self._bank[view.key, what]

    def train(self, mode: bool = True) -> "TAVP":
        if not mode:
            self._bank.clear()
        return super().train(mode)

    def _view_levels(self, view: View) -> list[Tensor]:
        return self._once(view, "levels", lambda: self.levels(self._pixels(view)))

    def _example(self, view: View, label: int) -> Example:
        levels = [level[0] for level in self._view_levels(view)]
        tokens = self._once(view, "tokens", partial(as_tokens, levels))
        return describe(levels, self._sides(view, label), tokens)

    def _sides(self, view: View, label: int) -> Tensor:
        return torch.from_numpy(two_sides(view.record, label)).to(self.working_scale.device).float()

    def _frozen_sam(self, pixels: Tensor) -> list[Tensor]:
        *early, embedding = self.backbone(pixels)
        return [maps.to(embedding.dtype) for maps in (*early, embedding)]

    def decode(
        self, pixels: Tensor, sam: Sequence[Tensor], levels: Sequence[Tensor], support: Support
    ) -> tuple[Tensor, Tensor | None]:
        """One query's logits (C, 1, H / 4, W / 4), and the auto-prompt's own."""
        fused = None if self.fusion is None else self.fusion(pixels, sam[0], sam[-1])
        if self.auto_prompt is None:
            return self.head(sam[-1], fused, None), None
        dense, coarse = self.auto_prompt(levels, sam[-1], support)
        return coarse + self.head(sam[-1], fused, dense), coarse

    def loss(self, pixels: Tensor, samples: Sequence[Any]) -> dict[str, Tensor]:
        pairs = zip(pixels, samples, strict=True)
        each = [self._episode_loss(one[None], sample.episode) for one, sample in pairs]
        return {name: torch.stack([losses[name] for losses in each]).mean() for name in each[0]}

    def _episode_loss(self, pixels: Tensor, episode: Any) -> dict[str, Tensor]:
        query, labels = episode.query, list(episode.supports)
        if self.backbone.adapters:
            sam = self.backbone(pixels)
        else:
            sam = self._once(query, "sam", partial(self._frozen_sam, pixels))
        sides = torch.stack([self._sides(query, label) for label in labels])
        truth, valid = sides[:, 0], sides.sum(1)
        if self.auto_prompt is None:
            logits, coarse = self.decode(pixels, sam, [], self.support)[0][labels], None
        else:
            examples = [
                [self._once(view, label, partial(self._example, view, label)) for view in views]
                for label, views in episode.supports.items()
            ]
            support = gather(examples, self.positions)
            logits, coarse = self.decode(pixels, sam, self._view_levels(query), support)
        logits = F.interpolate(logits, truth.shape[1:], mode="bilinear")
        losses = {"loss_seg": self.mask_loss(logits[:, 0], truth, valid)}
        if coarse is not None:
            shares, known = F.avg_pool2d(truth, STRIDE), F.avg_pool2d(valid, STRIDE) == 1
            losses["loss_dem"] = self.prompt_loss(coarse[:, 0], shares, known)
        return losses

    def encode_tiles(self, tiles: Tensor, support: Support | None = None) -> list[Tensor]:
        """The class logits (B, C, size / 4, size / 4) of uint8 tiles."""
        support = support or self.support
        pixels = self.data_preprocessor.normalise(tiles)
        sam, levels = self.backbone(pixels), [] if self.levels is None else self.levels(pixels)
        groups = [
            support.select(slice(start, start + _CLASSES_AT_ONCE))
            for start in range(0, max(1, len(support.prototypes)), _CLASSES_AT_ONCE)
        ]
        logits = []
        for at in range(len(tiles)):
            tile = pixels[at, None], [x[at, None] for x in sam], [x[at, None] for x in levels]
            logits.append(torch.cat([self.decode(*tile, group)[0][:, 0] for group in groups]))
        joined = torch.stack(logits)
        if self.levels is not None:
            joined = joined.where(support.prototypes[:, 0].any(1)[:, None, None], _ABSENT)
        return [joined]

    @torch.no_grad()
    def logits(
        self, image: np.ndarray, scale: float | None = None, support: Support | None = None
    ) -> np.ndarray:
        """(h, w, C): each class against the rest, over the whole of an RGB image."""
        resized = self.resized(image, scale)
        with self.autocast():
            (maps,) = self.tiling.blend(resized, partial(self.encode_tiles, support=support))
        return unpadded(maps, resized)

    def _segment(self, image: np.ndarray, scale: float | None) -> Result:
        if self.levels is not None and len(self.support.prototypes) != len(self.legend.classes):
            raise UserError(
                f"The model holds the support of {len(self.support.prototypes)} classes, but its "
                f"legend names {len(self.legend.classes)}. Give the run's adapter.safetensors."
            )
        return self.regions(self.logits(image, scale), image.shape[:2])

    def forward(  # type: ignore[override]
        self, inputs: Sequence[Tensor], data_samples: Sequence[Any], mode: str = "predict"
    ) -> Any:
        """A sample that brings its own `support` is a one-way episode of the benchmark."""
        if mode != "predict" or "support" not in data_samples[0]:
            return super().forward(inputs, data_samples, mode)
        own_legend, own_support = self.legend, self.support
        try:
            for image, sample in zip(inputs, data_samples, strict=True):
                self.use_support([(shot, {0}) for shot in sample.support], ONE_WAY, self.scale)
                super().forward([image], [sample])
        finally:
            self.legend = own_legend
            self._keep(own_support)
        return data_samples

    def _load_from_state_dict(self, state: dict, prefix: str, *arguments: Any) -> None:
        """The support takes the state's size, so that a model can go on to other classes."""
        own = zip(Support._fields, self.support, strict=True)
        self._keep(state.get(f"{prefix}support_{name}", kept).clone() for name, kept in own)
        self._bank.clear()
        super()._load_from_state_dict(state, prefix, *arguments)


def _shrunk(mask: np.ndarray, shape: tuple[int, int]) -> Tensor:
    shares = cv2.resize(mask.astype(np.float32), shape[::-1], interpolation=cv2.INTER_AREA)
    return torch.from_numpy(shares)
