"""What is particular to each annotation tool, and the files written for them."""

import base64
import io
import json
import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from sam_peft.errors import UserError
from sam_peft.formats.coco import write_coco
from sam_peft.formats.folders import read_data
from sam_peft.formats.images import read_image
from sam_peft.formats.labelme import write_labelme
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Legend, Record

SQUARE = [[10, 10], [30, 10], [30, 30], [10, 30]]


def first(folder):
    return read_data(folder).splits["train"][0]


def base64_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    "crowds, extra, objects",
    [(1, {}, 5), (1, {"attributes": {"occluded": False}}, 6), (14, {}, 6)],
    ids=["crowd", "cvat brush", "all brushed"],
)
def test_iscrowd(tmp_path, scenes, edit_json, crowds, extra, objects):
    (path,) = scenes.write("rle", tmp_path)
    edit_json(path, lambda d: [a.update(iscrowd=1, **extra) for a in d["annotations"][:crowds]])
    record = first(tmp_path)
    assert (len(record.instances), len(record.ignore)) == (objects, 6 - objects)


def test_coco_paths_from_windows_and_names_in_any_case(tmp_path, scenes, edit_json):
    (path,) = scenes.write("coco", tmp_path)

    def change(document):
        document["images"][0]["file_name"] = "C:\\Users\\me\\A.jpg"
        document["images"][1]["file_name"] = "..\\photos\\bla\u030a 2.JPG"
        document["categories"].append({"id": 1, "name": "Leaf "})
        document["annotations"][0]["category_id"] = "1"

    edit_json(path, change)
    assert scenes.matches(read_data(tmp_path))


def test_boxes_are_filled_among_outlines_and_refused_alone(tmp_path, scenes, edit_json):
    (path,) = scenes.write("coco", tmp_path)
    box = {"segmentation": [], "bbox": [2, 3, "4", 5]}
    edit_json(path, lambda document: document["annotations"][0].update(box))
    assert first(tmp_path).instances[0].mask.box == (2, 3, 6, 8)
    edit_json(path, lambda document: [a.update(box) for a in document["annotations"]])
    with pytest.raises(UserError, match="boxes but no outlines"):
        read_data(tmp_path)


def test_yolo_boxes_and_bad_lines(tmp_path, save):
    save(tmp_path / "a.jpg")
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(UserError, match="boxes but no outlines"):
        read_data(tmp_path)
    (tmp_path / "classes.txt").write_text("pod\n")
    (tmp_path / "a.txt").write_text("0 5 5 30 5 30 30\n1 0 0 1 0 1 1\n0 0 0 1 0 1\n")
    with pytest.raises(UserError, match=r"(?s)line 1: .*fractions.*line 2: .*class 1.*line 3"):
        read_data(tmp_path)


@pytest.fixture
def labelme(tmp_path, save):
    def labelme(*shapes, **fields):
        save(tmp_path / "a.png")
        shapes = [{"label": "pod", "points": SQUARE, **shape} for shape in shapes]
        document = {"shapes": shapes, "imagePath": "a.png", **fields}
        (tmp_path / "a.json").write_text(json.dumps(document))
        return first(tmp_path)

    return labelme


@pytest.mark.parametrize(
    "kind, points, area",
    [
        ("rectangle", [[30, 30], [10, 10]], 400),
        ("rectangle", SQUARE, 400),
        ("rotation", SQUARE, 400),
        ("oriented_rectangle", SQUARE, 400),
        ("circle", [[20, 20], [26, 28]], 314),
        ("ellipse", [[10, 10], [50, 10], [50, 30], [10, 30]], 628),
        ("cuboid", SQUARE + [[x + 5, y] for x, y in SQUARE], 500),
        ("linestrip", [*SQUARE, [10, 12]], 400),
    ],
)
def test_labelme_shapes(labelme, kind, points, area):
    (instance,) = labelme({"shape_type": kind, "points": points}).instances
    assert instance.mask.area == pytest.approx(area, rel=0.02)


def test_labelme_mask_shape_over_the_border(labelme):
    pixels = np.tri(6, 8, dtype=np.uint8)
    shape = {"shape_type": "mask", "points": [[-2, 36], [5, 41]], "mask": base64_png(pixels)}
    assert np.array_equal(np.asarray(labelme(shape).instances[0].mask)[36:, :6], pixels[:4, 2:])


def test_labelme_groups_holes_and_ignore(labelme):
    far = [[40, 0], [50, 0], [50, 10], [40, 10]]
    record = labelme(
        {"group_id": 0},
        {"group_id": 0, "points": far},
        {"label": "_background_", "points": [[15, 15], [20, 20]], "shape_type": "rectangle"},
        {"group_id": 0, "label": "stem"},
        {"label": "__ignore__", "points": far},
        {"shape_type": "point", "points": [[3, 3]]},
    )
    assert [(i.label, i.mask.area) for i in record.instances] == [(0, 475), (1, 400)]
    assert [mask.area for mask in record.ignore] == [100]


def test_points_alone_are_refused(labelme):
    with pytest.raises(UserError, match="only points"):
        labelme({"shape_type": "point", "points": [[3, 3]]})


def test_labelme_after_renaming_or_without_its_image(tmp_path, labelme):
    pixels = np.full((40, 60, 3), 7, np.uint8)
    assert labelme({}, imagePath="D:\\old.png", imageData=base64_png(pixels)).name == "a.png"
    (tmp_path / "a.png").unlink()
    assert np.array_equal(read_image(first(tmp_path).path), pixels)


def test_via_shapes_and_images_not_yet_visited(tmp_path, save):
    shapes = [
        {"name": "rect", "x": 1, "y": 2, "width": 10, "height": 5},
        {"name": "circle", "cx": 20, "cy": 20, "r": 10},
        {"name": "ellipse", "cx": 30, "cy": 20, "rx": 15, "ry": 5, "theta": 1.571},
        {"name": "polyline", "all_points_x": [0, 9, 20], "all_points_y": [0, 9, 0]},
        {"name": "point", "cx": 3, "cy": 3},
    ]
    regions = {n: {"shape_attributes": s, "region_attributes": {}} for n, s in enumerate(shapes)}
    entries = {n: {"filename": save(tmp_path / f"{n}.jpg").name, "regions": {}} for n in range(5)}
    entries[0]["regions"] = regions
    (tmp_path / "via.json").write_text(json.dumps(entries))
    (record,) = read_data(tmp_path).splits["train"]
    boxes = [instance.mask.box for instance in record.instances]
    assert boxes == [(1, 2, 11, 7), (10, 10, 30, 30), (25, 5, 35, 35)]


@pytest.fixture
def prediction(tmp_path, save):
    """A ring with an island and a far part, and an object that fills the ring."""
    y, x = np.mgrid[:40, :60]
    radius = np.hypot(y - 20, x - 20)
    ring = (radius < 3) | ((radius > 9) & (radius < 16)) | (x > 55)
    masks = Mask.from_array(ring), Mask.from_array((radius <= 9) & ~ring)
    instances = [Instance(masks[0], 1, 0.75), Instance(masks[1], 0, 0.5)]
    return Record(save(tmp_path / "work/photos/ä.jpg"), "ä.jpg", (40, 60), instances)


@pytest.mark.parametrize(
    "legend",
    [Legend("objects", ("z", "=1+1")), Legend("regions", ("z", "a"), ((0, 9, 0), (7, 0, 0)), None)],
)
@pytest.mark.parametrize("kind", ["coco", "labelme"])
def test_a_round_trip_keeps_the_masks_after_a_move(tmp_path, prediction, legend, kind):
    out = tmp_path / "work/out"
    write_coco(out / "annotations.json", legend, [prediction])
    write_labelme(out / "labelme/ä.json", legend, prediction)
    shutil.move(tmp_path / "work", tmp_path / "moved")
    data = read_data(tmp_path / "moved/out" / {"coco": "annotations.json"}.get(kind, kind))
    (record,) = data.splits["train"]
    assert data.legend == legend and record.path == tmp_path / "moved/photos/ä.jpg"
    found, written = (
        {(i.label, i.score, np.asarray(i.mask).tobytes()) for i in r.instances}
        for r in (record, prediction)
    )
    assert found == written
    assert len(record.ignore) == (legend.background is None)


def test_pycocotools_reads_written_coco(tmp_path, prediction):
    empty = Record(prediction.path, "b.jpg", (5, 5))
    write_coco(tmp_path / "a.json", Legend("objects", ("a", "b")), iter([empty, prediction]))
    coco = COCO(tmp_path / "a.json")
    assert [image["file_name"] for image in coco.imgs.values()] == ["b.jpg", "ä.jpg"]
    for annotation, instance in zip(coco.imgToAnns[2], prediction.instances, strict=True):
        assert np.array_equal(coco.annToMask(annotation), instance.mask)
        assert coco.cats[annotation["category_id"]]["name"] == "ab"[instance.label]
        assert annotation["id"] > 0 and annotation["score"] == instance.score


def test_writing_coco_takes_flat_memory_and_is_atomic(tmp_path, prediction):
    path, legend = tmp_path / "out/a.json", Legend("objects", ("a", "b"))
    tracemalloc.start()
    write_coco(path, legend, (prediction for _ in range(1000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    before = path.read_bytes()
    assert peak < len(before)
    with pytest.raises(AttributeError):
        write_coco(path, legend, [prediction, None])
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def coco(images, annotated, shape=(40, 60), polygon=SQUARE, **more):
    """A document that lists the names `images`, with one seed for each index in `annotated`."""
    outline = {"category_id": 1, "segmentation": [np.ravel(polygon).tolist()]}
    size = {"height": shape[0], "width": shape[1]}
    return json.dumps(
        {
            "images": [{"id": n, "file_name": name, **size} for n, name in enumerate(images)],
            "categories": [{"id": 1, "name": "seed"}],
            "annotations": [{"id": n, "image_id": n, **outline} for n in annotated],
            **more,
        }
    )


def test_label_studios_outlines_on_a_turned_photo_are_shares_of_the_upright_one(tmp_path, save):
    exif = Image.Exif()
    exif[274] = 6
    save(tmp_path / "a.jpg", (300, 400), exif=exif)
    shares = np.array([(0.1, 0.1), (0.3, 0.1), (0.3, 0.2), (0.1, 0.2)])
    info = {"contributor": "Label Studio"}
    text = coco(["a.jpg"], [0], (300, 400), shares * (400, 300), info=info)
    (tmp_path / "result.json").write_text(text)
    assert first(tmp_path).instances[0].mask.box == (30, 40, 90, 80)
    save(tmp_path / "a.jpg", (400, 300))
    with pytest.raises(UserError, match="labels are for 400 x 300"):
        read_data(tmp_path)


def test_vias_coco_has_unopened_images_and_an_object_for_each_attribute(tmp_path, save):
    names = [save(tmp_path / f"{n}.jpg").name for n in range(5)]
    info = {"description": "VIA project exported to COCO format"}
    (tmp_path / "via.json").write_text(coco(names, [0, 0], info=info))
    assert [len(record.instances) for record in read_data(tmp_path).splits["train"]] == [1]


def test_mostly_empty_yolo_files_are_unlabelled_unless_they_have_a_yaml_file(tmp_path, save):
    for n in range(5):
        label = save(tmp_path / f"{n}.jpg").with_suffix(".txt")
        label.write_text("" if n else "0 .1 .1 .5 .1 .5 .5")
    assert len(read_data(tmp_path).splits["train"]) == 1
    (tmp_path / "data.yaml").write_text("names: [seed]")
    assert len(read_data(tmp_path).splits["train"]) == 5


@pytest.mark.parametrize("folder", ["images", "."])
def test_mended_files_join_an_export_that_only_lists_their_photos(tmp_path, save, folder):
    names = [f"images/{save(tmp_path / 'images' / f'{n}.jpg').name}" for n in range(6)]
    cvat = [{"name": "", "id": 0, "url": ""}]
    (tmp_path / "instances.json").write_text(coco(names, range(3), licenses=cvat))
    seeds = [Instance(Mask(np.ones((5, 5), bool), x, 9, (40, 60))) for x in (5, 25)]
    for name in "3.jpg", "4.jpg":
        mended = Record(save(tmp_path / folder / name), name, (40, 60), seeds)
        write_labelme(mended.path.with_suffix(".json"), Legend("objects", ("seed",)), mended)
    records = sorted(read_data(tmp_path).splits["train"], key=lambda record: record.path.name)
    assert [len(record.instances) for record in records] == [1, 1, 1, 2, 2, 0]


def test_a_shape_drawn_over_predicted_regions_replaces_them(tmp_path, save, edit_json):
    forest = np.zeros((40, 60), bool)
    forest[15:20, 15:20] = forest[:5, 50:] = True
    regions = [Instance(Mask.from_array(~forest), 0), Instance(Mask.from_array(forest), 1)]
    record = Record(save(tmp_path / "a.jpg"), "a.jpg", (40, 60), regions)
    write_labelme(tmp_path / "a.json", Legend("regions", ("field", "forest"), (0, 1), None), record)
    drawn = {"label": "field", "points": SQUARE}
    edit_json(tmp_path / "a.json", lambda document: document["shapes"].append(drawn))
    assert [one.mask.area for one in first(tmp_path).instances] == [2350, 50]


@pytest.mark.parametrize("mask", ["Mask of a.tif", "masks/Count Masks of a.tif"])
def test_imagejs_names_for_masks(tmp_path, save, mask):
    save(tmp_path / "a.tif")
    save(tmp_path / mask, np.pad(np.full((20, 40), 255, np.uint8), 10))
    assert first(tmp_path).instances[0].mask.area == 800


def test_voc_ids_that_ran_out_are_refused(tmp_path, save):
    save(tmp_path / "JPEGImages/a.jpg", (60, 80))
    ids = np.arange(1, 301).reshape(15, 20).repeat(4, 0).repeat(4, 1)
    save(tmp_path / "SegmentationObject/a.png", ids.astype(np.uint8))
    with pytest.raises(UserError, match="repeats its ids"):
        read_data(tmp_path)
    save(tmp_path / "SegmentationObject/a.png", ids.astype(np.uint16))
    assert len(first(tmp_path).instances) == 300
