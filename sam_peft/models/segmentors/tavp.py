"""The model of the TAVP paper: a support set says what to segment in a query."""

from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sam_peft.datasets.episodes import ONE_WAY, Episode, Labelled, View, two_sides
from sam_peft.datasets.scale import WorkingScale
from sam_peft.errors import UserError
from sam_peft.formats.records import Legend
from sam_peft.inference.maps import region_logits, to_regions
from sam_peft.inference.result import Result
from sam_peft.models.cdtap.cnn import FrozenCNN, Whitening
from sam_peft.models.cdtap.decoder import PromptedDecoder
from sam_peft.models.cdtap.prototypes import (
    Example,
    Support,
    as_tokens,
    class_axes,
    describe,
    gather,
)
from sam_peft.models.sam.decoder import STRIDE
from sam_peft.models.segmentors.base import Segmentor
from sam_peft.registry import MODELS, build_part

_Value = TypeVar("_Value")
_CLASSES_AT_ONCE = 8
_KEPT_POSITIONS = 32768  # over all classes: this bounds the adapter file
_FAMILIAR = 0.15  # the least cosine with a trained class at which what was learnt of it is used
_ABSENT = -20.0  # the logit of a class that no support image shows


@MODELS.register_module()
class TAVP(Segmentor):
    """Segments regions, each class against the rest.

    Args:
        cnn, widths: The config of the frozen CNN, and the axes that are kept of each level.
        auto_prompt: The config of the CDTAP branch. With None there is no CNN and no support.
        fusion: The config of the fused features. With None there is no high-level token either.
        mask_loss, prompt_loss: The configs of equations 6 and 7.
        positions: How many support positions of each class take part in cycle matching.
        blind: The share of episodes in which one class, or all but it, is also sought with the
            class-agnostic inputs alone. That keeps the model ready for classes it has not seen.
        decoded: How many of a training episode's prompts go on through SAM's decoder.
        mirror: Predict the mean of each tile and its mirror image. Not for an image that is
            resized whole where training had a left and a right class, or the support may have.
    """

    trained_axes: Tensor
    has_sides: Tensor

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
        blind: float = 0.5,
        decoded: int = 2,
        mirror: bool = True,
        **base: Any,
    ) -> None:
        super().__init__(backbone, **base)
        if self.legend.task != "regions":
            raise UserError("CDTAP segments regions. For objects, leave out --config.")
        if not auto_prompt and not fusion:
            raise UserError("TAVP needs `auto_prompt` or `fusion`: with neither, nothing learns.")
        dim, embedding_dim = self.backbone.dim, self.backbone.embedding_dim
        self.fusion = build_part(fusion, dim=dim, embedding_dim=embedding_dim) if fusion else None
        self.auto_prompt: Any = None
        tokens, dense_dim = len(self.legend.classes), 0
        if auto_prompt:
            self.cnn = FrozenCNN(cnn)
            self.whitening = Whitening(self.cnn, widths)
            if backbone.get("out_indices") is None:  # every global block but the last
                blocks = enumerate(self.backbone.encoder.blocks[:-1])
                self.backbone.out_indices = tuple(i for i, one in blocks if not one.window_size)
            sam_widths = [dim] * len(self.backbone.out_indices) + [embedding_dim]
            sizes = {"widths": self.whitening.widths, "sam_widths": sam_widths}
            self.auto_prompt = build_part(auto_prompt, **sizes)
            tokens, dense_dim = int(bool(fusion)), self.auto_prompt.dim
        self.head = PromptedDecoder(self.backbone.weights, tokens, dense_dim)
        self.mask_loss, self.prompt_loss = build_part(mask_loss), build_part(prompt_loss)
        self.positions, self.blind, self.decoded, self.mirror = positions, blind, decoded, mirror
        for name in Support._fields:
            self.register_buffer(f"support_{name}", torch.zeros(0))
        self.register_buffer("trained_axes", torch.zeros(0), persistent=False)
        self.register_buffer("has_sides", torch.zeros(()))
        self._bank: dict[Hashable, Any] = {}

    @property
    def support(self) -> Support:
        return Support(*(self.get_buffer(f"support_{name}") for name in Support._fields))

    def _keep(self, support: Iterable[Tensor]) -> None:
        for name, tensor in zip(Support._fields, support, strict=True):
            setattr(self, f"support_{name}", tensor.to(self.working_scale.device))

    def prepare(self, dataset: Any) -> None:
        super().prepare(dataset)
        self.has_sides.fill_(dataset.has_sides)
        if self.auto_prompt is None:
            return
        if not self.whitening.fitted:  # a model that goes on from another keeps its axes
            with self.autocast():
                self.whitening.fit(self.cnn(self._pixels(view)) for view in dataset.some_views())
        self._keep(self.encode_support(dataset.support_images(), self.legend, self.scale))
        self.trained_axes = class_axes(self.support.prototypes)

    def use_support(
        self,
        images: Iterable[tuple[Labelled, Container[int]]],
        legend: Legend,
        scale: WorkingScale,
        resize: float | None = None,
    ) -> None:
        """From now on segment the classes of `legend`, as `images` show them, times `resize`."""
        self._keep(self.encode_support(images, legend, scale, resize))
        self.keep_scale(scale)
        self.legend = legend

    @torch.no_grad()
    def encode_support(
        self,
        images: Iterable[tuple[Labelled, Container[int]]],
        legend: Legend,
        scale: WorkingScale,
        resize: float | None = None,
    ) -> Support:
        """Encode each image once, for the classes that come with it."""
        if self.auto_prompt is None:
            raise UserError("This model was trained without the CDTAP branch: it takes no support.")
        classes: list[list[Example]] = [[] for _ in legend.classes]
        for (image, record), labels in images:
            resized = self.tiling.resize(image, scale.shape(image.shape, resize))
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

    def levels(self, pixels: Tensor) -> list[Tensor]:
        """The CNN's whitened levels; none without the CDTAP branch."""
        return [] if self.auto_prompt is None else self.whitening(self.cnn(pixels))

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

    def _fused(self, pixels: Tensor, sam: Sequence[Tensor]) -> Tensor | None:
        return None if self.fusion is None else self.fusion(pixels, sam[0], sam[-1])

    def loss(self, pixels: Tensor, samples: Sequence[Any]) -> dict[str, Tensor]:
        pairs = zip(pixels, samples, strict=True)
        each = [self._episode_loss(one[None], sample.episode) for one, sample in pairs]
        return {name: torch.stack([losses[name] for losses in each]).mean() for name in each[0]}

    def _episode_loss(self, pixels: Tensor, episode: Episode) -> dict[str, Tensor]:
        query, labels = episode.query, list(episode.supports)
        if self.backbone.adapters:
            sam = self.backbone(pixels)
        else:
            sam = self._once(query, "sam", partial(self._frozen_sam, pixels))
        sides = [self._sides(query, label) for label in labels]
        if self.auto_prompt is None:
            logits = self.head(sam[-1], self._fused(pixels, sam), None)[labels]
            return {"loss_seg": self._mask_loss(logits, torch.stack(sides))}

        examples = [
            [self._once(view, label, partial(self._example, view, label)) for view in views]
            for label, views in episode.supports.items()
        ]
        blind, invert = (torch.rand(2) < torch.tensor([self.blind, 0.5])).tolist()
        if blind:
            examples.append([one.inverted() if invert else one for one in examples[0]])
            sides.append(sides[0].flip(0) if invert else sides[0])
        support, truth = gather(examples, self.positions), torch.stack(sides)
        familiar = torch.arange(len(truth), device=truth.device) < len(labels)
        dense, coarse = self.auto_prompt(pixels, self._view_levels(query), sam, support, familiar)
        shares = F.avg_pool2d(truth, STRIDE)
        some = torch.randperm(len(dense))[: self.decoded].tolist()
        logits = coarse[some] + self.head(sam[-1], self._fused(pixels, sam), dense[some])
        return {
            "loss_seg": self._mask_loss(logits, truth[some]),
            "loss_dem": self.prompt_loss(coarse[:, 0], shares[:, 0], shares.sum(1) == 1),
        }

    def _mask_loss(self, logits: Tensor, sides: Tensor) -> Tensor:
        logits = F.interpolate(logits, sides.shape[2:], mode="bilinear")
        return self.mask_loss(logits[:, 0], sides[:, 0], sides.sum(1))

    def _decode(self, pixels: Tensor, sam: Sequence[Tensor], levels: Sequence[Tensor]) -> Tensor:
        """One query's logits (C, 1, H / 4, W / 4)."""
        fused, support = self._fused(pixels, sam), self.support
        if self.auto_prompt is None:
            return self.head(sam[-1], fused, None)
        groups = []
        for start in range(0, len(support.prototypes), _CLASSES_AT_ONCE):
            some = support.select(slice(start, start + _CLASSES_AT_ONCE))
            likeness = class_axes(some.prototypes) @ self.trained_axes.T
            familiar = likeness.amax(1) > _FAMILIAR
            dense, coarse = self.auto_prompt(pixels, levels, sam, some, familiar)
            groups.append(coarse + self.head(sam[-1], fused, dense))
        shown = support.prototypes[:, 0].any(1)
        return torch.cat(groups).where(shown[:, None, None, None], _ABSENT)

    def encode_tiles(self, tiles: Tensor) -> list[Tensor]:
        """The class logits (B, C, size / 4, size / 4) of uint8 tiles."""
        pixels = self.data_preprocessor.normalise(tiles)
        sided = self.scale.side and (len(self.legend.classes) > 1 or self.has_sides)
        mirror = self.mirror and not sided
        if mirror:
            pixels = torch.cat([pixels, pixels.flip(3)])
        sam, levels = self.backbone(pixels), self.levels(pixels)
        each = [
            self._decode(pixels[at, None], *([x[at, None] for x in maps] for maps in (sam, levels)))
            for at in range(len(pixels))
        ]
        logits = torch.stack(each)[:, :, 0]
        if mirror:
            logits = (logits[: len(tiles)] + logits[len(tiles) :].flip(3)) / 2
        return [logits]

    @torch.no_grad()
    def logits(self, image: np.ndarray, scale: float | None = None) -> np.ndarray:
        """(h, w, C): each class against the rest, over the whole of an RGB image."""
        with self.autocast():
            return region_logits(image, self.scale, scale, self.tiling, self.encode_tiles)

    def _segment(self, image: np.ndarray, scale: float | None) -> Result:
        if self.auto_prompt is not None and len(self.support.prototypes) != len(
            self.legend.classes
        ):
            raise UserError(
                f"The model holds the support of {len(self.support.prototypes)} classes, but its "
                f"legend names {len(self.legend.classes)}. Give the run's adapter.safetensors."
            )
        return to_regions(self.legend, self.logits(image, scale), image.shape[:2])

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
        state.setdefault(f"{prefix}has_sides", torch.zeros(()))  # optional in format 1
        own = zip(Support._fields, self.support, strict=True)
        self._keep(state.get(f"{prefix}support_{name}", kept).clone() for name, kept in own)
        if len(self.support.prototypes):
            self.trained_axes = class_axes(self.support.prototypes)
        self._bank.clear()
        super()._load_from_state_dict(state, prefix, *arguments)


def _shrunk(mask: np.ndarray, shape: tuple[int, int]) -> Tensor:
    shares = cv2.resize(mask.astype(np.float32), shape[::-1], interpolation=cv2.INTER_AREA)
    return torch.from_numpy(shares)
