"""Telling the user that photos seem to be at another resolution than the training photos."""

from collections.abc import Mapping
from statistics import median

# Suggestions within this ratio of each other are mended by one scale.
SAME_SCALE = 1.6


def scale_advice(suggestions: Mapping[str, float | None]) -> list[str]:
    """A line for each group of images, given by name, that suggest about the same scale."""
    groups: list[list[tuple[float, str]]] = []
    for scale, name in sorted((scale, name) for name, scale in suggestions.items() if scale):
        if not groups or scale > SAME_SCALE * groups[-1][0][0]:
            groups.append([])
        groups[-1].append((scale, name))
    return [
        f"The scale seems off in {len(group)} of {len(suggestions)} images, such as {group[0][1]}: "
        "their objects are not the size seen in training. If they were taken at another "
        f"resolution, predict them with --scale {median(scale for scale, _ in group):.2g}"
        for group in sorted(groups, key=len, reverse=True)
    ]
