"""Keeping one mask for each object."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance
from sam_peft.formats.shapes import meeting_boxes
from sam_peft.registry import MODELS

Box = tuple[int, int, int, int]


def touching_pairs(masks: Sequence[Mask]) -> list[tuple[int, int]]:
    """The pairs i < j whose boxes meet, in order."""
    return sorted((i, j) for i, j in meeting_boxes(masks, masks) if i < j)


@MODELS.register_module()
@dataclass
class MaskSuppression:
    """Drops a mask that overlaps a better one by more than a threshold.

    `iou` is equation 13 of the DSGA paper. `containment` is the share of the smaller mask that lies
    inside the larger, which also removes parts of objects; None switches it off. It holds within
    a class only, since a lesion may lie on a leaf.
    """

    iou: float = 0.75
    containment: float | None = 0.6

    def __call__(self, found: Sequence[Instance]) -> list[Instance]:
        """Those to keep, of objects that are sorted best first."""
        masks = [instance.mask for instance in found]
        kept = np.ones(len(masks), bool)
        for better, worse in touching_pairs(masks):
            if kept[better] and kept[worse]:
                a, b = masks[better], masks[worse]
                shared = a.overlap(b)
                kept[worse] = shared <= self.iou * (a.area + b.area - shared) and (
                    self.containment is None
                    or found[better].label != found[worse].label
                    or shared <= self.containment * min(a.area, b.area)
                )
        return [one for one, keep in zip(found, kept, strict=True) if keep]


def _area_within(mask: Mask, box: Box) -> int:
    left, top, right, bottom = np.maximum(0, np.subtract(box, (mask.x, mask.y) * 2))
    return int(np.count_nonzero(mask.crop[top:bottom, left:right]))


def group_pieces(pieces: Sequence[Instance], windows: Sequence[Box]) -> list[np.ndarray]:
    """Indices of the pieces of each object that is too large for one window.

    Two pieces are of one object if they have one class, and agree where both windows looked.
    """
    links, masks = [], [piece.mask for piece in pieces]
    for i, j in touching_pairs(masks):
        shared = masks[i].overlap(masks[j])
        seen = _area_within(masks[i], windows[j]) + _area_within(masks[j], windows[i])
        if pieces[i].label == pieces[j].label and shared > 0.6 * (seen - shared):
            links.append((i, j))
    ends = np.array(links, int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(links)), tuple(ends)), shape=(len(pieces),) * 2)
    count, group = connected_components(graph, directed=False)
    return [np.flatnonzero(group == index) for index in range(count)]
