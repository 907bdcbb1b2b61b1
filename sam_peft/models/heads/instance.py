"""The instance head: one point prompt for each object, decoded in a window round it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sam_peft.formats.mask import Mask, paint
from sam_peft.models.adapters.protocol import zeroed
from sam_peft.models.heads.windows import Features, decode_boxes, place_windows
from sam_peft.models.sam.decoder import STRIDE, SAMDecoder, apply_kernels, token_kernels
from sam_peft.models.sam.encoder import PATCH
from sam_peft.models.sam.graphs import replayed
from sam_peft.models.sam.weights import SAMWeights
from sam_peft.registry import MODELS, build_part


def _offset_maps(points: Tensor, h: int, w: int) -> Tensor:
    """(N, 6, h, w): bounded terms of each cell's offset from the prompt.

    A kernel can weigh them into an ellipse, which parts an object from a like neighbour.
    """
    rows, columns = (torch.arange(n, device=points.device) + 0.5 for n in (h, w))
    x, y = ((points + 0.5) / STRIDE)[:, :, None, None].unbind(1)
    u, v = torch.broadcast_tensors((columns - x) / 8, (rows[:, None] - y) / 8)
    squared = u * u + v * v
    terms = u, v, u * u, v * v, u * v, (squared * (1 + squared / 4)).sqrt()
    return torch.stack(terms, 1) / (1 + squared / 4)[:, None]


@MODELS.register_module()
class InstanceHead(nn.Module):
    """SAM's decoder, prompted with points.

    Args:
        sampler, suppression, loss: Configs of those parts.
        windows: Window sides in tokens. A mask that reaches one window's edge is decoded again in
            the next. None stands for the whole embedding.
        reach: No window but the last is narrower than this many typical objects.
        prompts: The most objects of a training crop that get a prompt near their centre.
        own_prompts: The most further training prompts from `sampler`, wherever they fall. Those on
            background teach the predicted IoU to reject them.
        spotlight: Also mark the prompt's place with a learnt dense prompt, which starts at zero.
        gain: Scales SAM's logits, whose great confidence makes the first gradients wild.
        detail: Whether there are fused features. They get a kernel of their own, since SAM's is
            so large that it would magnify their every change a hundredfold.
    """

    def __init__(
        self,
        weights: SAMWeights,
        sampler: dict[str, Any],
        suppression: dict[str, Any],
        loss: dict[str, Any],
        windows: Sequence[int | None] = (6, 14),
        prompts: int = 12,
        own_prompts: int = 8,
        spotlight: bool = True,
        gain: float = 1.0,
        detail: bool = False,
        trainable: bool = True,
        reach: float = 0.0,
    ) -> None:
        super().__init__()
        self.decoder = SAMDecoder(weights, trainable, pixel_scale=True)
        self.sampler, self.suppression = build_part(sampler), build_part(suppression)
        self.mask_loss = build_part(loss)
        self.windows, self.reach = tuple(windows), reach
        self.prompts, self.own_prompts = prompts, own_prompts
        self.gain, self.spotlight, self.detail_kernel = gain, None, None
        if detail:
            self.detail_kernel = token_kernels(self.decoder.dim, 1, self.decoder.mask_dim + 6)
            zeroed(self.detail_kernel).requires_grad_(trainable)
        if spotlight:
            self.spotlight = nn.Parameter(torch.zeros(self.decoder.dim), requires_grad=trainable)

    def forward(
        self, embedding: Tensor, detail: Tensor | None, points: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Mask logits (N, 4 h, 4 w) and quality logits (N,), for windows and a point in each."""
        h, w = embedding.shape[2:]
        if self.spotlight is not None:
            x, y = ((points + 0.5) / PATCH - 0.5)[:, :, None, None].unbind(1)
            rows, columns = (torch.arange(n, device=points.device) for n in (h, w))
            glow = (-((rows[:, None] - y) ** 2) - (columns - x) ** 2).exp()
            embedding = embedding + (glow[..., None] * self.spotlight).movedim(3, 1)
        tokens, features = self.decoder(embedding, self.decoder.embed_points(points, (h, w)))
        logits = self.gain * apply_kernels(self.decoder.kernel(tokens), features)[:, 0]
        if self.detail_kernel is not None and detail is not None:
            maps = detail, _offset_maps(points, 4 * h, 4 * w)
            detail = torch.cat([one.to(features.dtype) for one in maps], 1)
            logits = logits + apply_kernels(self.detail_kernel(tokens[:, 1]), detail)[:, 0]
        # The sigmoid of this is close to SAM's predicted IoU, and is bounded.
        return logits, 4 * (self.decoder.quality(tokens) - 0.5)

    def decode(self, embedding: Tensor, detail: Tensor | None, points: Tensor) -> Sequence[Tensor]:
        """`forward`, as the device does it fastest."""
        return replayed(self, self, embedding, detail, points, multiple=32)

    def windows_for(self, size: float) -> tuple[int | None, ...]:
        """The window sides for objects whose typical root area is `size` pixels."""
        *first, last = self.windows
        widened = {max(side, round(self.reach * size / PATCH)) for side in first if side}
        return *sorted(side for side in widened if last is None or side < last), last

    def loss(
        self,
        images: Sequence[Features],
        samples: Sequence[Any],
        proposals: Sequence[np.ndarray],
        size: float,
    ) -> dict[str, Tensor]:
        """`proposals` holds the sampler's own points for each training crop."""
        terms, errors, windows = [], [], self.windows_for(size)
        for features, sample, proposed in zip(images, samples, proposals, strict=True):
            valid = sample.valid.cpu().numpy()
            points, masks = self._training_prompts(sample, valid, proposed)
            is_valid = valid[tuple(points.round().astype(int).T[::-1])]
            for members, boxes in _assign(points, masks, windows, features.embedding.shape[:2]):
                logits, quality = decode_boxes(self.decode, features, points[members], boxes)
                logits = F.interpolate(logits[:, None], scale_factor=STRIDE, mode="bilinear")[:, 0]
                views = [np.s_[top:bottom, left:right] for left, top, right, bottom in boxes]
                targets = [np.asarray(masks[i])[v] for i, v in zip(members, views, strict=True)]
                truth, counted = (
                    torch.as_tensor(np.stack(crops), device=logits.device)
                    for crops in (targets, [valid[view] for view in views])
                )
                found, real = (logits > 0) & counted, truth.flatten(1).any(1)
                iou = (found & truth).sum((1, 2)) / (found | truth).sum((1, 2)).clamp(min=1)
                # A crop with nothing labelled still needs a prompt, which may be on ignored pixels.
                known = torch.as_tensor(is_valid[members], device=iou.device)
                error = F.binary_cross_entropy_with_logits(quality, iou, reduction="none")
                errors.append(error * (known | real))
                terms.append(self.mask_loss.terms(logits[real], truth[real], counted[real]))
        return {
            "loss_instance": self.mask_loss.weigh(torch.cat(terms)),
            "loss_quality": torch.cat(errors).mean(),
        }

    def _training_prompts(
        self, sample: Any, valid: np.ndarray, proposed: np.ndarray
    ) -> tuple[np.ndarray, list[Mask]]:
        """Points, at least one, and the mask that each should give: empty on background."""
        masks = [instance.mask for instance in sample.record.instances]
        chosen = torch.randperm(len(masks))[: self.prompts].tolist()
        if not len(proposed) and not chosen:
            proposed = torch.rand(1, 2).numpy() * (np.array(valid.shape[::-1]) - 1)
        own = proposed[torch.randperm(len(proposed))[: max(self.own_prompts, not chosen)].tolist()]
        order = sorted(range(len(masks)), key=lambda i: -masks[i].area)
        owners = paint([masks[i] for i in order], [i + 1 for i in order], valid.shape) - 1
        columns, rows = own.round().astype(int).T
        usable = valid[rows, columns] | (not chosen)
        masks.append(Mask(np.zeros((0, 0), bool), 0, 0, valid.shape))
        targets = chosen + owners[rows, columns][usable].tolist()
        return np.concatenate([sample.points[chosen], own[usable]]), [masks[i] for i in targets]


def _assign(
    points: np.ndarray, masks: list[Mask], windows: Sequence[int | None], grid: Sequence[int]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Prompt indices and their boxes, for each window size.

    Some objects stay in a window too small for them, so that it learns to reach its edge.
    """
    pending = np.arange(len(points))
    extents = np.array([mask.box for mask in masks])
    real = np.array([mask.area > 0 for mask in masks])
    for window in windows:
        boxes = place_windows(points[pending], window, grid)
        beyond = ((extents[pending] - boxes) * (-1, -1, 1, 1) > 0).any(1) & real[pending]
        passed = beyond & (torch.rand(len(pending)).numpy() < 0.6)
        passed &= (passed.cumsum() <= 3) & (window != windows[-1])
        if not passed.all():
            yield pending[~passed], boxes[~passed]
        pending = pending[passed]
