"""Changes of light, colour and sharpness, as between cameras, days and stains."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from sam_peft.datasets.warping import log_uniform
from sam_peft.registry import TRANSFORMS


@TRANSFORMS.register_module()
@dataclass
class RandomColour:
    """Jitters `img`. Ratios are the largest factor either way; `hue` is in degrees.

    The turn of hue is kept small, since colour is often what tells one class from another.
    """

    brightness: float = 1.35
    gamma: float = 1.45
    saturation: float = 1.6
    balance: float = 1.1
    hue: float = 20.0
    blur: float = 0.2
    noise: float = 0.15

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        rng = results["rng"]

        def factor(largest: float) -> float:
            return log_uniform(rng, 1 / largest, largest)

        grey = np.full((3, 3), 1 / 3)
        turn = cv2.Rodrigues(np.full(3, np.radians(rng.uniform(-self.hue, self.hue)) / 3**0.5))[0]
        mix = grey + factor(self.saturation) * (turn - grey)
        gains = factor(self.brightness) * np.array([factor(self.balance) for _ in range(3)])
        image = cv2.transform(results["img"], gains[:, None] * mix)
        curve = 255 * np.linspace(0, 1, 256) ** factor(self.gamma)
        image = cv2.LUT(image, curve.round().astype(np.uint8))
        if rng.random() < self.blur:
            image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 1.2))
        if rng.random() < self.noise:
            grain = rng.standard_normal(image.shape, np.float32) * rng.uniform(2, 8)
            image = np.clip(image + grain, 0, 255).astype(np.uint8)
        results["img"] = image
        return results
