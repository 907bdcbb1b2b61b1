"""One object from the masks of all the prompts that fell on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance
from sam_peft.formats.shapes import union
from sam_peft.models.heads.suppression import touching_pairs
from sam_peft.models.heads.windows import Box

_AGREEMENT = {True: 0.6, False: 0.75}  # the least IoU, by whether either mask is cut


@dataclass
class Sighting:
    """What one prompt `found` in its `window` of the image, and whether the window `cut` it."""

    found: Instance
    window: Box
    cut: bool


def join_sightings(sightings: Sequence[Sighting], consensus: float) -> list[Instance]:
    """The objects, best first. Sightings of one object vote on its pixels.

    If n agree, what the best one's score lacks of 1 is divided by n to the power `consensus`.
    With a `consensus` of 0, only those that a window cut are joined.
    """
    objects = [one.found for one in sightings if not (one.cut or consensus)]
    for group in _groups([one for one in sightings if one.cut or consensus]):
        best = max((one.found for one in group), key=lambda found: found.score)
        if len(group) == 1:
            objects.append(best)
        elif (mask := _majority(group)).area:
            score = 1 - (1 - best.score) / len(group) ** consensus
            objects.append(replace(best, mask=mask, score=score))
    return sorted(objects, key=lambda found: -found.score)


def _groups(sightings: Sequence[Sighting]) -> list[list[Sighting]]:
    pairs = touching_pairs([one.found.mask for one in sightings])
    links = [(i, j) for i, j in pairs if _agree(sightings[i], sightings[j])]
    ends = np.array(links, int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(links)), tuple(ends)), shape=(len(sightings),) * 2)
    count, labels = connected_components(graph, directed=False)
    groups: list[list[Sighting]] = [[] for _ in range(count)]
    for label, one in zip(labels, sightings, strict=True):
        groups[label].append(one)
    return groups


def _agree(a: Sighting, b: Sighting) -> bool:
    """Whether they have one class, and much the same pixels where both windows looked."""
    first, second = a.found.mask, b.found.mask
    if a.found.label != b.found.label or not (shared := first.overlap(second)):
        return False
    seen = first.crop[_within(first, b.window)].sum() + second.crop[_within(second, a.window)].sum()
    return shared > _AGREEMENT[a.cut or b.cut] * (seen - shared)


def _majority(group: Sequence[Sighting]) -> Mask:
    """The pixels that at least half of the windows which hold them give to the object."""
    masks = [one.found.mask for one in group]
    whole = union(masks, masks[0].shape)
    lead = np.zeros(whole.crop.shape, np.int16)
    for one, mask in zip(group, masks, strict=True):
        lead[_within(whole, one.window)] -= 1
        lead[_within(whole, mask.box)][mask.crop] += 2
    return Mask.from_array(whole.crop & (lead >= 0), whole.x, whole.y, whole.shape)


def _within(mask: Mask, box: Box) -> tuple[slice, slice]:
    """The part of the mask's `crop` that lies in a box of the image."""
    left, top, right, bottom = (
        max(0, a - b) for a, b in zip(box, (mask.x, mask.y) * 2, strict=True)
    )
    return slice(top, bottom), slice(left, right)
