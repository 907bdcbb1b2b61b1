"""The same polygons, written as each annotation tool would write them."""

import csv
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

CLASSES = ("leaf", "räv")


def fill(points, shape):
    (rle,) = coco_mask.frPyObjects([np.ravel(points).astype(float).tolist()], *shape)
    return coco_mask.decode(rle).astype(bool)


class Scenes:
    """Seeded images, each with (class, polygon) objects that do not touch. The last is empty."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.shapes, self.objects = {}, {}
        for name, count in (("a", 6), ("blå 2", 8), ("none", 0)):
            self.shapes[name] = (int(self.rng.integers(62, 70)), int(self.rng.integers(92, 99)))
            cells = self.rng.permutation(12)[:count]
            self.objects[name] = [(CLASSES[n % 2], self._star(c)) for n, c in enumerate(cells)]

    def _star(self, cell):
        turn = np.linspace(0, 2 * np.pi, 7, endpoint=False)
        rim = self.rng.uniform(5, 8, (7, 1)) * np.column_stack([np.cos(turn), np.sin(turn)])
        return np.rint(rim + np.array([cell % 4 * 22 + 11, cell // 4 * 20 + 10])).tolist()

    def expected(self, name):
        return sorted((c, fill(p, self.shapes[name]).tobytes()) for c, p in self.objects[name])

    def matches(self, data, split="train"):
        found = {
            record.path.stem: sorted(
                (data.legend.classes[i.label], np.asarray(i.mask).tobytes())
                for i in record.instances
            )
            for record in data.splits[split]
        }
        return found == {name: self.expected(name) for name in self.objects}

    def write(self, kind, folder):
        """Write the images and one labelling. Returns the label files."""
        images = folder / "images" if kind in ("yolo", "masks", "voc") else folder
        images.mkdir(parents=True, exist_ok=True)
        for name, shape in self.shapes.items():
            pixels = self.rng.integers(0, 256, (*shape, 3), np.uint8)
            Image.fromarray(pixels).save(images / f"{name}.JPG")
        before = set(folder.rglob("*.*"))
        getattr(self, f"_{kind}")(folder)
        return sorted(set(folder.rglob("*.*")) - before)

    def _coco(self, folder, segmentation=lambda points, shape: [np.ravel(points).tolist()]):
        document = {
            "images": [
                {"id": n, "file_name": f"{name}.JPG", "height": shape[0], "width": shape[1]}
                for n, (name, shape) in enumerate(self.shapes.items())
            ],
            "categories": [{"id": 7 * n, "name": name} for n, name in enumerate(CLASSES)],
            "annotations": [
                {
                    "id": 100 * n + k,
                    "image_id": n,
                    "category_id": 7 * CLASSES.index(label),
                    "segmentation": segmentation(points, self.shapes[name]),
                    "iscrowd": 0,
                }
                for n, name in enumerate(self.shapes)
                for k, (label, points) in enumerate(self.objects[name])
            ],
        }
        (folder / "annotations.json").write_text(json.dumps(document))

    def _rle(self, folder):
        def encode(points, shape):
            rle = coco_mask.encode(np.asfortranarray(fill(points, shape), np.uint8))
            return {"size": rle["size"], "counts": rle["counts"].decode()}

        self._coco(folder, encode)

    def _labelme(self, folder):
        for name, (height, width) in self.shapes.items():
            document = {
                "shapes": [{"label": c, "points": p} for c, p in self.objects[name]],
                "imagePath": f"{name}.JPG",
                "imageHeight": height,
                "imageWidth": width,
            }
            (folder / f"{name}.json").write_text(json.dumps(document))

    def _regions(self, name):
        return [
            {
                "shape_attributes": {
                    "name": "polygon",
                    "all_points_x": [x for x, _ in points],
                    "all_points_y": [y for _, y in points],
                },
                "region_attributes": {"quality": "3", "organ": label},
            }
            for label, points in self.objects[name]
        ]

    def _via(self, folder):
        entries = {n: {"filename": f"{n}.JPG", "regions": self._regions(n)} for n in self.shapes}
        (folder / "project.json").write_text(json.dumps({"_via_img_metadata": entries}))

    def _via_csv(self, folder):
        keys = ("shape_attributes", "region_attributes")
        with (folder / "export.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["#filename", "region_shape_attributes", "region_attributes"])
            for name in self.shapes:
                for region in self._regions(name) or [{key: {} for key in keys}]:
                    writer.writerow([f"{name}.JPG", *(json.dumps(region[key]) for key in keys)])

    def _yolo(self, folder):
        (folder / "labels").mkdir()
        (folder / "data.yaml").write_text(f"nc: 2\nnames: {list(CLASSES)}\n", encoding="utf-8")
        for name, shape in self.shapes.items():
            lines = [
                f"{CLASSES.index(label)} "
                + " ".join(f"{value:.6f}" for value in np.divide(points, shape[::-1]).ravel())
                for label, points in self.objects[name]
            ]
            (folder / "labels" / f"{name}.txt").write_text("\n".join(lines))

    def _masks(self, folder, name="masks", value=lambda n, label: CLASSES.index(label) + 1):
        (folder / name).mkdir()
        (folder / "classes.txt").write_text("\n".join(CLASSES), encoding="utf-8")
        for stem, shape in self.shapes.items():
            canvas = np.zeros(shape, np.uint8)
            for n, (label, points) in enumerate(self.objects[stem]):
                canvas[fill(points, shape)] = value(n, label)
            Image.fromarray(canvas).save(folder / name / f"{stem}.png")

    def _voc(self, folder):
        self._masks(folder, "SegmentationClass")
        self._masks(folder, "SegmentationObject", lambda n, label: 2 * n + 1)


@pytest.fixture
def make_scenes():
    return Scenes


@pytest.fixture
def scenes():
    return Scenes(0)


@pytest.fixture(params=["coco", "rle", "labelme", "via", "via_csv", "yolo", "masks", "voc"])
def kind(request):
    return request.param


@pytest.fixture
def save():
    """Save an array, or a grey photo of the given (H, W), making its folder."""

    def save(path, pixels=(40, 60), **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.full(pixels, 90, np.uint8) if isinstance(pixels, tuple) else pixels
        Image.fromarray(pixels).save(path, **options)
        return path

    return save


@pytest.fixture
def edit_json():
    def edit(path, change):
        document = json.loads(path.read_text())
        change(document)
        path.write_text(json.dumps(document))

    return edit
