"""Doubting finds that are far smaller than anything that was labelled, such as dust on a scan."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sam_peft.formats.records import Instance, Record

_ENOUGH = 30  # labelled objects, for the smallest of them to say how small one can be
_CROWD = 5  # finds of a class in an image, for their median to be that of real objects


def _shares(instances: Sequence[Instance], usual: Sequence[Instance]) -> np.ndarray:
    """Each area over the median of its class in `usual`; infinite where that cannot be told."""
    medians = {
        label: np.median([one.mask.area for one in usual if one.label == label])
        for label in {one.label for one in usual}
    }
    return np.array(
        [
            one.mask.area / medians[one.label]
            if one.label in medians and not one.mask.touches_border
            else np.inf
            for one in instances
        ]
    )


def least_share(records: Sequence[Record]) -> float:
    """The least area of a whole object over the median of its class in its image; 0 if unknown."""
    shares = np.concatenate([_shares(record.instances, record.instances) for record in records])
    return float(shares.min()) if np.isfinite(shares).sum() >= _ENOUGH else 0.0


def doubt_specks(
    found: Sequence[Instance], usual: Sequence[Instance], least: float
) -> list[Instance]:
    """`found`, best first. Below the share `least` of the area, a score shrinks with the width."""
    counts = Counter(one.label for one in usual)
    usual = [one for one in usual if counts[one.label] >= _CROWD]
    scored = [
        replace(one, score=one.score * float(np.sqrt(share / least))) if share < least else one
        for one, share in zip(found, _shares(found, usual), strict=True)
    ]
    return sorted(scored, key=lambda one: -one.score)
