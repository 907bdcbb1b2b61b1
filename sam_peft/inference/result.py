"""What a model found in one image."""

from dataclasses import dataclass, field, replace

import numpy as np

from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Legend
from sam_peft.inference.traits import Row, in_units, measure


@dataclass
class Result:
    """Objects, best first, or one instance for each region class that is present.

    `foreground` is the probability of any class as uint8 (0 to 255), over the whole image but at
    the model's own resolution. `suggested_scale` is set where the objects' size suggests that
    the photo's resolution differs from the training photos': the `scale` that would mend it.
    `doubt` (0 to 1) is higher where the model is less sure of the image.
    """

    legend: Legend
    shape: tuple[int, int]
    instances: list[Instance]
    foreground: np.ndarray = field(repr=False)
    suggested_scale: float | None = None
    doubt: float = 0.0

    @property
    def count(self) -> int:
        return len(self.instances)

    @property
    def masks(self) -> list[Mask]:
        """`numpy.asarray(mask)` gives a mask at the image's size."""
        return [instance.mask for instance in self.instances]

    @property
    def scores(self) -> np.ndarray:
        return np.array([instance.score for instance in self.instances], np.float32)

    @property
    def labels(self) -> np.ndarray:
        """Indices into `legend.classes`."""
        return np.array([instance.label for instance in self.instances], np.int64)

    def with_finds(self, instances: list[Instance], doubt: float) -> "Result":
        # An image with no find may be empty, or of a kind that the model misses altogether.
        return replace(self, instances=instances, doubt=doubt if instances else max(doubt, 0.5))

    def to_table(self, pixel_size: float | None = None, unit: str = "mm") -> list[Row]:
        """The rows of `objects.csv`: in pixels, or in `unit` given a `pixel_size`."""
        return in_units(measure(self.instances, self.legend, self.shape), pixel_size, unit)
