import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from sam_peft.errors import UserError
from sam_peft.formats.coco import write_coco
from sam_peft.formats.folders import align, read_data
from sam_peft.formats.records import Legend


def counts(data, split="train"):
    return [len(record.instances) for record in data.splits[split]]


@pytest.mark.parametrize("seed", range(3))
def test_the_same_labels_give_the_same_masks_in_every_format(tmp_path, make_scenes, kind, seed):
    scenes = make_scenes(seed)
    scenes.write(kind, tmp_path)
    data = read_data(tmp_path)
    assert data.legend == Legend("objects", ("leaf", "räv"))
    assert scenes.matches(data)


def test_splits_may_reuse_names(tmp_path, make_scenes, kind):
    folders = {"train": "Train", "val": "valid", "test": "test_set"}
    scenes = {split: make_scenes(seed) for seed, split in enumerate(folders)}
    for split, folder in folders.items():
        scenes[split].write(kind, tmp_path / folder)
    data = read_data(tmp_path)
    assert all(scenes[split].matches(data, split) for split in folders)
    assert [record.name for record in data.splits["val"]] == ["a.JPG", "blå 2.JPG", "none.JPG"]


@pytest.mark.parametrize("kind, labels", [("yolo", "labels"), ("masks", "masks")])
def test_splits_inside_the_image_and_label_folders(tmp_path, make_scenes, kind, labels):
    scenes = {"train": make_scenes(0), "val": make_scenes(1)}
    for split, scene in scenes.items():
        scene.write(kind, tmp_path / "scratch")
        for folder in ("images", labels):
            shutil.move(tmp_path / "scratch" / folder, tmp_path / "set" / folder / split)
    for names in (tmp_path / "scratch").iterdir():
        shutil.move(names, tmp_path / "set")
    data = read_data(tmp_path / "set")
    assert all(scenes[split].matches(data, split) for split in scenes)


def test_unlabelled_is_not_empty(tmp_path, scenes, kind, save):
    scenes.write(kind, tmp_path)
    save(tmp_path / "later.jpg")
    (tmp_path / "._a.json").write_bytes(b"\0\5")
    (tmp_path / "scalars.json").write_text('{"loss": 1}\n{"loss": 0}\n')
    data = read_data(tmp_path)
    assert counts(data) == [6, 8, 0]
    assert "Not labelled, left out (1): later.jpg." in data.notes
    assert "Labelled as empty (1): none.JPG." in data.notes


def test_all_problems_are_named_at_once(tmp_path, scenes, kind):
    scenes.write(kind, tmp_path)
    next(tmp_path.rglob("a.JPG")).unlink()
    cut = next(tmp_path.rglob("none.JPG"))
    cut.write_bytes(cut.read_bytes()[:-500])
    with pytest.raises(UserError, match=r"(?s)\ba\.(JPG|txt|png).*none\.JPG"):
        read_data(tmp_path)


@pytest.mark.parametrize("kind", ["coco", "labelme", "via", "masks"])
def test_a_resized_image_is_refused(tmp_path, scenes, kind, save):
    scenes.write(kind, tmp_path)
    save(next(tmp_path.rglob("a.JPG")), (30, 45))
    with pytest.raises(UserError, match=r"a\.JPG"):
        read_data(tmp_path)


def test_a_missing_image_is_not_taken_from_another_split(tmp_path, scenes):
    for split in ("train", "test"):
        scenes.write("coco", tmp_path / split)
    (tmp_path / "train/a.JPG").unlink()
    with pytest.raises(UserError, match=r"a\.JPG is missing"):
        read_data(tmp_path)


def test_labels_drawn_upright_stay_on_a_turned_image(tmp_path, scenes, kind, save):
    scenes.write(kind, tmp_path)
    exif = Image.Exif()
    exif[0x0112] = 6
    save(next(tmp_path.rglob("a.JPG")), scenes.shapes["a"][::-1], exif=exif)
    assert scenes.matches(read_data(tmp_path))


@pytest.mark.parametrize("kind", ["coco", "labelme", "masks"])
def test_labels_drawn_on_the_stored_pixels_turn_with_the_image(tmp_path, scenes, kind, save):
    scenes.write(kind, tmp_path)
    before = np.asarray(read_data(tmp_path).splits["train"][0].instances[0].mask)
    exif = Image.Exif()
    exif[0x0112] = 6
    save(next(tmp_path.rglob("a.JPG")), scenes.shapes["a"], exif=exif)
    after = read_data(tmp_path).splits["train"][0].instances
    assert any(np.array_equal(instance.mask, np.rot90(before, -1)) for instance in after)


def test_two_labellings_ask_which(tmp_path, scenes):
    scenes.write("coco", tmp_path)
    del scenes.objects["a"][2:]
    scenes.write("labelme", tmp_path)
    with pytest.raises(UserError, match=r"--labels labelme .*--labels coco"):
        read_data(tmp_path)
    assert counts(read_data(tmp_path, labels="LabelMe"))[0] == 2
    assert counts(read_data(tmp_path, labels="coco"))[0] == 6
    assert counts(read_data(tmp_path / "annotations.json"))[0] == 6
    with pytest.raises(UserError, match="no labels match yolo"):
        read_data(tmp_path, labels="yolo")


def test_choosing_a_file_keeps_the_other_splits(tmp_path, scenes):
    (first,) = scenes.write("coco", tmp_path / "train")
    shutil.copy(first, first.with_name("bob.json"))
    scenes.write("coco", tmp_path / "test")
    with pytest.raises(UserError, match=r"--labels bob\.json"):
        read_data(tmp_path)
    assert list(read_data(tmp_path, labels="bob.json").splits) == ["train", "test"]


def test_predictions_in_the_folder_are_not_trained_on(tmp_path, scenes, save):
    scenes.write("labelme", tmp_path)
    data = read_data(tmp_path)
    guess = data.splits["train"][0]
    guess.path, guess.name = save(tmp_path / "new.jpg", guess.shape), "new.jpg"
    write_coco(tmp_path / "out/annotations.json", data.legend, [guess])
    save(tmp_path / "out/overlays/new.jpg")
    assert scenes.matches(read_data(tmp_path))
    assert counts(read_data(tmp_path, labels="out/annotations.json")) == [6]


def test_class_masks_and_outlines_of_other_images_train_together(tmp_path, make_scenes):
    first, second = make_scenes(0), make_scenes(1)
    first.write("masks", tmp_path / "train")
    second.write("labelme", tmp_path / "test")
    data = read_data(tmp_path)
    assert first.matches(data) and second.matches(data, "test")


def test_empty_folders_are_named(tmp_path, save):
    save(tmp_path / "a.jpg")
    with pytest.raises(UserError, match="1 image and no labels"):
        read_data(tmp_path)
    (tmp_path / "a.json").write_text(json.dumps({"shapes": [], "imagePath": "a.jpg"}))
    with pytest.raises(UserError, match="no objects"):
        read_data(tmp_path)


def test_objects_as_regions(tmp_path, scenes):
    scenes.write("coco", tmp_path)
    data = read_data(tmp_path, "regions")
    assert data.legend == Legend("regions", ("leaf", "räv"), (1, 2), 0)
    leaves = [np.frombuffer(m, bool) for name, m in scenes.expected("a") if name == "leaf"]
    assert counts(data) == [2, 2, 0]
    assert np.array_equal(np.ravel(data.splits["train"][0].instances[0].mask), np.any(leaves, 0))


def test_align_by_name(tmp_path, scenes):
    scenes.write("coco", tmp_path)
    data = read_data(tmp_path)
    aligned = align(data, Legend("objects", ("stem", "LEAF")))
    assert [i.label for i in aligned.splits["train"][0].instances] == [1, 1, 1]
    assert "räv" in aligned.notes[-1]
    assert counts(align(data, Legend("regions", ("leaf",), (255,)))) == [1, 1, 0]
    with pytest.raises(UserError, match="leaf, räv, but the model knows road, tree"):
        align(read_data(tmp_path, "regions"), Legend("regions", ("road", "tree"), (1, 2)))


def test_align_by_value_where_masks_have_no_names(tmp_path, save):
    save(tmp_path / "a.jpg", (4, 4))
    save(tmp_path / "a_mask.png", np.array([[0, 2, 3, 255]] * 4, np.uint8))
    legend = Legend("regions", ("house", "road", "lake"), (0, 3, 2), None)
    (record,) = align(read_data(tmp_path), legend).splits["train"]
    assert {i.label: i.mask.x for i in record.instances} == {0: 0, 1: 2, 2: 1}
    assert [mask.x for mask in record.ignore] == [3]


def test_one_class_aligns_with_one_class(tmp_path, save):
    save(tmp_path / "a.jpg", (9, 9))
    save(tmp_path / "a_mask.png", np.diag([1, 0, 0, 1, 0, 0, 1, 0, 0]).astype(np.uint8))
    assert counts(align(read_data(tmp_path), Legend("objects", ("seed",)))) == [3]


@pytest.mark.parametrize(
    "folder, expected",
    [
        ("cvat_coco", {"train": (6, 29)}),
        ("cvat_coco/annotations/instances_default.json", {"train": (6, 29)}),
        ("roboflow_coco", {"train": (17, 104), "test": (8, 49)}),
        ("via", {"train": (8, 12)}),
    ],
)
def test_real_exports(real_data, folder, expected):
    data = read_data(real_data / "exports" / folder)
    assert {s: (len(counts(data, s)), sum(counts(data, s))) for s in data.splits} == expected


def test_real_labelme_agrees_with_its_own_conversion(real_data):
    folder = real_data / "exports/labelme_voc"
    drawn, painted = (read_data(folder, labels=labels) for labels in ("labelme", "masks"))
    assert counts(drawn) == counts(painted) == [3, 6, 3]
    assert drawn.legend == painted.legend
    for ours, theirs in zip(drawn.splits["train"], painted.splits["train"], strict=True):
        for a, b in zip(ours.instances, theirs.instances, strict=True):
            assert a.label == b.label and a.mask.overlap(b.mask) > 0.85 * b.mask.area


def test_real_regions(real_data):
    land = ("building", "land", "road", "vegetation", "water")
    aerial = read_data(real_data / "aerial/train")
    assert aerial.legend == Legend("regions", land, (0, 1, 2, 3, 4), None)
    for record in aerial.splits["train"]:
        values = np.asarray(Image.open(real_data / f"aerial/train/masks/{record.path.stem}.png"))
        assert all(np.array_equal(i.mask, values == i.label) for i in record.instances)
        assert sum(mask.area for mask in record.ignore) == (values == 255).sum()
    assert read_data(real_data / "lungs").legend == Legend("regions", ("foreground",), (255,), 0)


@pytest.mark.parametrize(
    "file",
    ["cvat_coco/annotations/instances_default.json", "roboflow_coco/train/_annotations.coco.json"],
)
def test_real_polygons_equal_pycocotools(real_data, file):
    coco = COCO(real_data / "exports" / file)
    ids = {image["file_name"]: image["id"] for image in coco.imgs.values()}
    for record in read_data(real_data / "exports" / file).splits["train"]:
        expected = [coco.annToRLE(a)["counts"].decode() for a in coco.imgToAnns[ids[record.name]]]
        assert [instance.mask.to_rle()["counts"] for instance in record.instances] == expected
