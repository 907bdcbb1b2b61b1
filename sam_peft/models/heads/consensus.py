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

_WHOLE_IOU, _CUT_IOU = 0.75, 0.6  # at which two masks agree, and if either is cut


@dataclass
class Sighting:
    """What one prompt `found` in its `window` of the image, and whether the window `cut` it."""

    found: Instance
    window: Box
    cut: bool


def join_sightings(sightings: Sequence[Sighting], consensus: float) -> list[Instance]:
    """The objects, best first. Sightings of one object vote on its pixels.

    Where the votes for a pixel add up to n times the best one, what that score lacks of 1 is
    divided by n to the power `consensus`. If that is 0, only cut sightings are joined.
    """
    objects = [one.found for one in sightings if not (one.cut or consensus)]
    for group in _groups([one for one in sightings if one.cut or consensus]):
        objects.append(_vote(group, consensus) if len(group) > 1 else group[0].found)
    return sorted((one for one in objects if one.mask.area), key=lambda one: -one.score)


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
    """Whether they have one class and much the same pixels, but for those beyond a cut."""
    if a.found.label != b.found.label or not (shared := a.found.mask.overlap(b.found.mask)):
        return False
    seen = sum(
        np.count_nonzero(mask.crop[_within(mask, other.window)]) if other.cut else mask.area
        for mask, other in ((a.found.mask, b), (b.found.mask, a))
    )
    return shared > (_CUT_IOU if a.cut or b.cut else _WHOLE_IOU) * (seen - shared)


def _vote(group: Sequence[Sighting], consensus: float) -> Instance:
    """A pixel needs half the votes of the windows that hold it. A score is a vote's weight."""
    best = max((one.found for one in group), key=lambda found: found.score)
    whole = union([one.found.mask for one in group], best.mask.shape)
    votes, voters = np.zeros((2, *whole.crop.shape), np.float32)
    for one in group:
        mask, weight = one.found.mask, one.found.score / best.score if best.score else 1
        votes[_within(whole, mask.box)][mask.crop] += weight
        voters[_within(whole, one.window)] += weight
    mask = Mask.from_array(whole.crop & (2 * votes >= voters), whole.x, whole.y, whole.shape)
    return replace(best, mask=mask, score=1 - (1 - best.score) / float(votes.max()) ** consensus)


def _within(mask: Mask, box: Box) -> tuple[slice, slice]:
    """The part of the mask's `crop` that lies in a box of the image."""
    left, top, right, bottom = (
        max(0, a - b) for a, b in zip(box, (mask.x, mask.y) * 2, strict=True)
    )
    return slice(top, bottom), slice(left, right)
