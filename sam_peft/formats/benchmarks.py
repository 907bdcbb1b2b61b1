"""The cross-domain benchmarks as they are distributed, and their conversion to a mask folder."""

import csv
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from sam_peft.errors import UserError
from sam_peft.formats.atomic import atomic_path, write_text
from sam_peft.formats.decoding import read_pixels
from sam_peft.formats.files import read_text, walk
from sam_peft.formats.images import read_image
from sam_peft.formats.limits import MAX_CLASS_VALUES
from sam_peft.progress import track

VOC_CLASSES = (
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor"
)
# By colour: 4 for red, 2 for green and 1 for blue. Black is "unknown".
LAND_COVER = {3: "urban", 6: "agriculture", 5: "rangeland", 2: "forest", 1: "water", 7: "barren"}
_CUTS = 6
_LEAST_COVER = 0.048

Picture = tuple[str, np.ndarray, np.ndarray]  # a name, RGB pixels and class values


@dataclass
class Benchmark:
    """`names` by mask value. Each scene gives the pictures that must stay in one split."""

    names: dict[int, str]
    scenes: list[Callable[[], Iterator[Picture]]]


def _numbered(classes: Sequence[str]) -> dict[int, str]:
    return dict(enumerate(["background", *classes]))


class _Download:
    """The files under a folder, found by the end of their path, however the archive was nested."""

    def __init__(self, root: Path) -> None:
        self.root, self.files = root, walk(root)
        self._by_name = {path.name: path for path in reversed(self.files)}

    def one(self, name: str) -> Path:
        if name not in self._by_name:
            raise UserError(f"{self.root}: there is no {name} in it. See docs/cdtap.md.")
        return self._by_name[name]

    def matching(self, *patterns: str) -> list[Path]:
        """The files of the first pattern that has any; of two with one name, the first."""
        for pattern in patterns:
            if found := {p.name: p for p in reversed(self.files) if p.match(pattern)}:
                return [found[name] for name in sorted(found)]
        raise UserError(f"{self.root}: there is no {patterns[-1]} in it. See docs/cdtap.md.")


def _binary(name: str, image: Path, mask: Path, value: int) -> Iterator[Picture]:
    levels = read_image(mask).max(2)
    yield name, read_image(image), (levels > levels.max() // 2) * np.uint8(value)


def read_isic(root: Path) -> Benchmark:
    download = _Download(root)
    table = download.one("class_id.csv")
    rows = [row for row in csv.reader(read_text(table).splitlines()[1:]) if row]
    if any(len(row) != 2 for row in rows):
        raise UserError(f"{table}: expected two columns, ID and Class.")
    diagnoses = dict(rows)  # type: ignore[arg-type]
    classes, scenes = sorted(set(diagnoses.values())), []
    for mask in download.matching("*_segmentation.png"):
        name = mask.stem.removesuffix("_segmentation")
        if name in diagnoses:
            value = classes.index(diagnoses[name]) + 1
            scenes.append(partial(_binary, name, download.one(f"{name}.jpg"), mask, value))
    return Benchmark(_numbered(classes), [*scenes])


def read_chest_xray(root: Path) -> Benchmark:
    download = _Download(root)
    names = {mask.stem.removesuffix("_mask"): mask for mask in download.matching("*_mask.png")}
    return Benchmark(
        _numbered(["lung"]),
        [partial(_binary, n, download.one(f"{n}.png"), mask, 1) for n, mask in names.items()],
    )


def _land_tiles(name: str, image: Path, mask: Path) -> Iterator[Picture]:
    pixels, colours = read_image(image), read_image(mask) >= 128
    if pixels.shape != colours.shape:
        raise UserError(f"{mask}: its size is not that of {image.name}.")
    codes = colours @ np.array([4, 2, 1], np.uint8)
    h, w = len(codes) // _CUTS, codes.shape[1] // _CUTS
    for row, column in product(range(_CUTS), repeat=2):
        tile = np.s_[row * h : (row + 1) * h, column * w : (column + 1) * w]
        present, areas = np.unique(codes[tile], return_counts=True)
        if len(present) > 1 and 0 not in present and areas.min() > _LEAST_COVER * h * w:
            yield f"{name}_{row}{column}", pixels[tile], codes[tile] - 1


def read_deepglobe(root: Path) -> Benchmark:
    download = _Download(root)
    names = {mask.stem.removesuffix("_mask"): mask for mask in download.matching("*_mask.png")}
    return Benchmark(
        {code - 1: name for code, name in sorted(LAND_COVER.items())},
        [partial(_land_tiles, n, download.one(f"{n}_sat.jpg"), mask) for n, mask in names.items()],
    )


def read_fss(root: Path) -> Benchmark:
    download = _Download(root)
    classes = sorted(set(read_text(download.one("fss_test_set.txt")).split()))
    folders = {path.parent.name: path.parent for path in download.files if path.name == "1.jpg"}
    if missing := set(classes) - folders.keys():
        raise UserError(f"{root}: there is no {min(missing)}/1.jpg in it. See docs/cdtap.md.")
    return Benchmark(
        _numbered(classes),
        [
            partial(_binary, f"{name}_{image.stem}", image, image.with_suffix(".png"), value)
            for value, name in enumerate(classes, 1)
            for image in sorted(folders[name].glob("[0-9]*.jpg"))
        ],
    )


def _indexed(image: Path, mask: Path) -> Iterator[Picture]:
    yield image.stem, read_image(image), read_pixels(mask)[0]


def read_voc(root: Path) -> Benchmark:
    download = _Download(root)
    masks = download.matching("SegmentationClassAug/*.png", "SegmentationClass/*.png")
    return Benchmark(
        _numbered(VOC_CLASSES.split()),
        [partial(_indexed, download.one(f"{mask.stem}.jpg"), mask) for mask in masks],
    )


READERS = {
    "isic": read_isic,
    "chest_xray": read_chest_xray,
    "deepglobe": read_deepglobe,
    "fss": read_fss,
    "voc": read_voc,
}


def _write(folder: Path, picture: Picture, size: int) -> None:
    name, pixels, values = picture
    resized = {
        "images": cv2.resize(pixels, (size, size), interpolation=cv2.INTER_AREA),
        "masks": cv2.resize(values, (size, size), interpolation=cv2.INTER_NEAREST_EXACT),
    }
    for kind, array in resized.items():
        with atomic_path(folder / kind / f"{name}.png") as path:
            Image.fromarray(array).save(path, "PNG", compress_level=1)


def prepare(
    name: str, source: Path, out: Path, size: int = 400, shots: int = 5, seed: int = 0
) -> Counter[str]:
    """Write a benchmark to `out` at `size` x `size`, and return each split's number of images.

    Scenes go to `train/`, in the seed's order, until it has `shots` images of each class. The rest
    go to `test/`. PASCAL VOC, the source domain, is all for training.
    """
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty. Give a new folder.")
    if size < 1 or shots < 1 or seed < 0:
        raise UserError("--size and --shots must be 1 or more, and --seed 0 or more.")
    benchmark = READERS[name](source)
    if len(benchmark.names) > MAX_CLASS_VALUES:
        raise UserError(f"{source}: more than {MAX_CLASS_VALUES - 1} classes are listed.")
    classes = {value for value, label in benchmark.names.items() if label != "background"}
    order = np.random.default_rng(seed).permutation(len(benchmark.scenes))
    shown: Counter[int] = Counter()
    written: Counter[str] = Counter()
    out = out.resolve()  # a link is filled, not replaced
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as temporary:
        folder = Path(temporary, "set")
        for index in track(order, "Preparing", len(order)):
            pictures = list(benchmark.scenes[index]())
            values = [v for *_, mask in pictures for v in classes.intersection(np.unique(mask))]
            needed = name == "voc" or any(shown[value] < shots for value in values)
            split = "train" if needed else "test"
            shown.update(values if needed else ())
            for picture in pictures:
                _write(folder / split, picture, size)
                written[split] += 1
        if not written:
            raise UserError(f"{source}: none of its images belongs to the benchmark.")
        lines = [f"{value}, {label}\n" for value, label in benchmark.names.items()]
        write_text(folder / "classes.txt", "".join(lines))
        folder.replace(out)
    return written
