"""From an image to its objects or regions, whichever runtime computes the networks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import truediv

import cv2
import numpy as np

from sam_peft.datasets.scale import WorkingScale, typical_size
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Legend
from sam_peft.inference.maps import as_bytes, probability, region_logits, to_regions, unpadded
from sam_peft.inference.result import Result
from sam_peft.inference.specks import doubt_specks
from sam_peft.inference.tiling import Encode, Tiling
from sam_peft.models.heads.consensus import Sighting, join_sightings
from sam_peft.models.heads.prompts import Sampler, sample_prompts
from sam_peft.models.heads.windows import Decode, Features, decode_points, to_mask
from sam_peft.models.sam.decoder import STRIDE

_CANDIDATE, _LIKELY = 0.25, 0.5  # scores
_MOST_PIXELS_AGAIN = 2e8  # a larger second look would take gigabytes that nobody asked for
_OTHER_FRAME = 2.2  # beyond this ratio of sides, an image may be a resized copy of its kind
_SAME_FRAME = 1.4  # beyond this one, objects of another size are not put down to chance
_FEW, _MANY = 3, 10


@dataclass
class ObjectStage:
    """The second stage. See `InstanceHead` and `AdaptedSAM` for the fields."""

    decode: Decode
    sampler: Sampler
    suppression: Callable[[Sequence[Instance]], list[Instance]]
    windows: Sequence[int | None]
    threshold: float
    second_look: Sequence[float] | None
    glance: float = 1.0
    speck_share: float = 0.0
    consensus: float = 0.0


@dataclass
class Finder:
    """`encode` takes uint8 tiles, and gives the foreground logits and then the `Features`."""

    legend: Legend
    scale: WorkingScale
    tiling: Tiling
    encode: Encode
    objects: ObjectStage | None
    left_out: Sequence[int] = ()  # classes that another scale is for

    def segment(self, image: np.ndarray, scale: float | None = None) -> Result:
        if self.objects is None:
            logits = region_logits(image, self.scale, scale, self.tiling, self.encode)
            return to_regions(self.legend, logits, image.shape[:2])
        return self.choose(self.candidates(image, scale))

    def choose(self, result: Result) -> Result:
        """Those of the `candidates` that reach the threshold."""
        assert self.objects is not None
        threshold = self.objects.threshold
        close = sum(max(0, 1 - abs(one.score - threshold) / 0.2) for one in result.instances)
        found = [one for one in result.instances if one.score >= threshold]
        return result.with_finds(found, doubt=close / (result.count + 1))

    def candidates(self, image: np.ndarray, scale: float | None = None) -> Result:
        """Objects down to a low score, best first."""
        assert self.objects is not None
        close = self.scale.close_classes
        result = replace(self, left_out=close)._at_suitable_scale(image, scale)
        if close:
            others = [label for label in range(len(self.legend.classes)) if label not in close]
            closer = replace(self, scale=self.scale.at_closer(), left_out=others)
            small = closer._at_suitable_scale(image, scale)
            coarse = cv2.resize(result.foreground, small.foreground.shape[::-1])
            both = sorted(result.instances + small.instances, key=lambda one: -one.score)
            result.instances = self.objects.suppression(both)
            result.foreground = np.maximum(coarse, small.foreground)
        found = doubt_specks(result.instances, _likely_objects(result), self.objects.speck_share)
        return replace(result, instances=found)

    def _at_suitable_scale(self, image: np.ndarray, scale: float | None) -> Result:
        assert self.objects is not None
        trained, usual = self.scale, self.objects.second_look
        if trained.side:
            return self._look(image, scale)
        asked = used = 1 if scale is None else scale
        if usual and trained.varies:
            used *= self.objects.glance
        result = self._look(image, used)
        framing = min(8, trained.frame / np.sqrt(image.shape[0] * image.shape[1]))
        if usual and scale is None:
            framed = self._in_training_frame(image, framing, result, usual[0])
            result, used = (framed, framing) if framed else (result, used)
        if not (areas := self._likely(result)):
            return result
        if scale is None and not 1 / _SAME_FRAME < framing < _SAME_FRAME:
            trained = replace(trained, spread=0)
        size = trained.size_of(areas, asked)
        ratios = np.array([size, typical_size(areas)]) * used / trained.size
        if usual and not any(usual[0] < ratio < usual[1] for ratio in ratios):
            result = self._look_again(
                image, np.clip(trained.size / size, used / 8, used * 2), result
            )
            size = trained.size_of(self._likely(result) or areas, asked)
        if not trained.is_usual(size * asked):
            result.suggested_scale = float(f"{trained.size / size:.2g}")
        return result

    def _in_training_frame(
        self, image: np.ndarray, framing: float, first: Result, least: float
    ) -> Result | None:
        """A look at the scale `framing`, which gives the training images' sides, if it is better.

        Other sides mean a wider or narrower view, or another resolution: see which finds more.
        """
        trained, areas = self.scale, self._likely(first)
        # Too few finds cannot lead a second look to the right scale.
        ratio = _SAME_FRAME if len(areas) < _FEW else _OTHER_FRAME
        if 1 / ratio < framing < ratio:
            return None
        # A look at a larger scale is dear, and needless if the first found many typical objects.
        if framing > 1 and len(areas) >= _MANY and typical_size(areas) > least * trained.size:
            return None
        other = self._look(image, framing)
        found = self._likely(other)
        if len(found) < _FEW or sum(found) <= 2 * sum(areas):
            return None
        return other if trained.is_usual(typical_size(found) * framing) else None

    def _look_again(self, image: np.ndarray, scale: float, first: Result) -> Result:
        """The objects at `scale`, and the surest of `first` that are too small to show there."""
        assert self.objects is not None
        if np.prod(self.scale.shape(image.shape, scale)) > _MOST_PIXELS_AGAIN:
            return first
        second = self._look(image, scale)
        if len(self._likely(first)) >= _FEW and not self._likely(second):
            return first
        sure = np.median([one.score for one in _likely_objects(second)] or [1])
        tiny = (0.4 * self.scale.size / scale) ** 2
        both = second.instances + [
            one for one in first.instances if one.mask.area < tiny and one.score >= 0.9 * sure
        ]
        threshold = self.objects.threshold
        both.sort(key=lambda one: one.score < threshold)  # what will not count must oust nothing
        return replace(second, instances=self.objects.suppression(both))

    def _likely(self, result: Result) -> list[float]:
        """The areas of the objects that are likely to be real, as `WorkingScale` compares them."""
        return self.scale.areas(_likely_objects(result))

    def _look(self, image: np.ndarray, scale: float | None) -> Result:
        """The objects that one pass at one scale finds."""
        stage, shape, classes = self.objects, image.shape[:2], len(self.legend.classes)
        assert stage is not None
        resized = self.tiling.resize(image, self.scale.shape(shape, scale))
        zoom = resized.shape[1] / shape[1], resized.shape[0] / shape[0]
        logits, *features = self.tiling.blend(resized, self.encode)
        maps = probability(unpadded(logits, resized))
        chances = maps[..., :classes]
        size = self.scale.size * self.scale.zoom(shape).mean()
        points, heights = sample_prompts(stage.sampler, maps, classes, size)

        sightings = []
        for decoded in decode_points(stage.decode, Features(*features), points, stage.windows):
            score = float(np.sqrt(decoded.quality * heights[decoded.prompt]))
            if score < min(_CANDIDATE, stage.threshold):
                continue
            if not (mask := to_mask(decoded, zoom, shape)).area:
                continue
            found = Instance(mask, _vote(mask, chances, zoom), score)
            if found.label in self.left_out:
                continue
            left, top, right, bottom = map(round, map(truediv, decoded.window, zoom * 2))
            sightings.append(Sighting(found, (left, top, right, bottom), decoded.cut))
        objects = stage.suppression(join_sightings(sightings, stage.consensus))
        sought = [label for label in range(classes) if label not in self.left_out]
        return Result(self.legend, shape, objects, as_bytes(chances[..., sought].max(2)))


def _likely_objects(result: Result) -> list[Instance]:
    return [one for one in result.instances if one.score > _LIKELY]


def _vote(mask: Mask, chances: np.ndarray, zoom: tuple[float, float]) -> int:
    """The class whose map (h, w, classes) is highest over the mask."""
    if chances.shape[2] == 1:
        return 0
    left, top, right, bottom = np.multiply(mask.box, zoom * 2) / STRIDE
    top, left = min(int(top), len(chances) - 1), min(int(left), chances.shape[1] - 1)
    cells = chances[top : int(bottom) + 1, left : int(right) + 1]
    share = cv2.resize(mask.crop.astype(np.float32), cells.shape[1::-1], None, 0, 0, cv2.INTER_AREA)
    return int(np.einsum("hw,hwc->c", share, cells).argmax())
