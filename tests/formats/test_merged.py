"""Folders put together from several days, people or tools."""

import base64
import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

from sam_peft.cli import main
from sam_peft.errors import UserError
from sam_peft.formats.folders import align, read_data
from sam_peft.formats.images import read_image
from sam_peft.formats.records import Legend


def names(data):
    return [record.name for record in data.splits["train"]]


def classes(data):
    return [[data.legend.classes[i.label] for i in r.instances] for r in data.splits["train"]]


def dots(*values):
    """A 2 x 2 dot of each value, in a row."""
    canvas = np.zeros((40, 60), np.uint8)
    for place, value in enumerate(values):
        canvas[4:6, 4 * place + 2 : 4 * place + 4] = value
    return canvas


@pytest.fixture
def masked(save):
    def masked(folder, name, mask):
        save(folder / "images" / f"{name}.png")
        return save(folder / "masks" / f"{name}.png", mask)

    return masked


def test_other_photos_with_the_same_names_are_no_second_labelling(tmp_path, scenes, kind):
    scenes.write(kind, tmp_path / "may")
    scenes.write("labelme", tmp_path / "june")
    assert len(names(read_data(tmp_path))) == 6


@pytest.mark.parametrize("other", ["labelme", "coco"])
def test_copies_labelled_twice_ask_which(tmp_path, scenes, other):
    scenes.write("labelme", tmp_path / "ann")
    scenes.write(other, tmp_path / "bo")
    for photo in (tmp_path / "ann").glob("*.JPG"):
        if other == "labelme":
            shutil.copy(photo, tmp_path / "bo")
        else:
            Image.open(photo).point(lambda v: v // 2).save(tmp_path / "bo" / photo.name, quality=60)
    with pytest.raises(UserError, match="labelled more than once"):
        read_data(tmp_path)
    assert scenes.matches(read_data(tmp_path, labels="bo"))


def test_faint_photos_of_two_days_are_no_copies(tmp_path, scenes, save):
    for place, (day, kind) in enumerate({"may": "coco", "june": "labelme"}.items()):
        scenes.write(kind, tmp_path / day)
        for name, shape in scenes.shapes.items():
            pixels = np.full(shape, 20, np.uint8)
            pixels[8:24, 8 + 40 * place : 24 + 40 * place] = 29
            save(tmp_path / day / f"{name}.JPG", pixels)
    assert len(names(read_data(tmp_path))) == 6


def test_several_labellings_can_be_chosen(tmp_path, scenes, capsys):
    (first,) = scenes.write("coco", tmp_path)
    shutil.copy(first, tmp_path / "mended.json")
    scenes.write("labelme", tmp_path / "bo b")
    with pytest.raises(UserError, match="other images, add: --labels 'bo b'"):
        read_data(tmp_path)
    assert main(["inspect", str(tmp_path), "--labels", "mended.json", "--labels", "bo b"]) == 0
    assert "6 images" in capsys.readouterr().out
    with pytest.raises(UserError, match="no labels match cy"):
        read_data(tmp_path, labels=["mended.json", "cy"])


@pytest.mark.parametrize(
    ("twice", "kind", "once"),
    [("train", "labelme", "june"), ("may", "coco", "."), ("may/later", "labelme", "may")],
)
def test_the_advice_keeps_the_labels_of_other_images(tmp_path, scenes, twice, kind, once):
    scenes.write(kind, tmp_path / once)
    (first,) = scenes.write("coco", tmp_path / twice)
    shutil.copy(first, first.with_name("mended.json"))
    for image in (tmp_path / twice).glob("*.JPG"):
        with Image.open(image) as picture:
            noise = np.random.default_rng(0).integers(0, 255, picture.size[::-1], np.uint8)
        Image.fromarray(noise).save(image, "JPEG")
    with pytest.raises(UserError, match="other images, add: --labels") as refusal:
        read_data(tmp_path)
    advised = str(refusal.value).rpartition(" ")[2]
    assert len(names(read_data(tmp_path, labels=["mended.json", advised]))) == 6


def test_a_missing_image_is_not_taken_from_another_day(tmp_path, scenes, kind):
    scenes.write(kind, tmp_path / "may")
    for labels in scenes.write("coco", tmp_path / "june"):
        labels.unlink()
    next((tmp_path / "may").rglob("a.JPG")).unlink()
    with pytest.raises(UserError, match=r"a\.JPG is missing"):
        read_data(tmp_path)


def test_a_namesake_of_an_unlabelled_photo_does_no_harm(tmp_path, scenes, save):
    (labels,) = scenes.write("coco", tmp_path / "photos")
    save(tmp_path / "photos/ruler.jpg")
    save(tmp_path / "round1/ruler.jpg", (9, 9))
    labels.rename(tmp_path / "round1/coco.json")
    assert scenes.matches(read_data(tmp_path))


def test_a_folder_of_single_objects_is_not_binary(tmp_path, masked):
    masked(tmp_path / "1", "a", dots(1, 1))
    for count in range(2, 7):
        masked(tmp_path / "2", count, dots(*range(1, count + 1)))
    masked(tmp_path / "2", "void", dots(255))
    assert list(map(len, classes(read_data(tmp_path)))) == [1, 2, 3, 4, 5, 6, 0]


def test_some_photos_may_be_copied_to_their_labels(tmp_path, scenes, edit_json):
    (labels,) = scenes.write("coco", tmp_path / "photos")
    for photo in list(tmp_path.glob("photos/*.JPG")):
        Image.open(photo).save(photo.with_suffix(".png"))
        photo.unlink()
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations/coco.json").write_text(labels.read_text().replace(".JPG", ".png"))
    labels.unlink()
    shutil.copy(tmp_path / "photos/a.png", tmp_path / "annotations")
    assert scenes.matches(read_data(tmp_path))


def test_labelme_takes_its_own_picture_before_another_of_that_name(tmp_path, scenes, edit_json):
    scenes.write("labelme", tmp_path / "labels")
    for labels in scenes.write("coco", tmp_path / "photos"):
        labels.unlink()
    shutil.copy(tmp_path / "labels/none.JPG", tmp_path / "photos")
    for photo in list(tmp_path.glob("labels/*.JPG")):
        data = base64.b64encode(photo.read_bytes()).decode()
        edit_json(photo.with_suffix(".json"), lambda file, data=data: file.update(imageData=data))
        photo.unlink()
    assert names(read_data(tmp_path)) == ["labels/a.json", "labels/blå 2.json", "photos/none.JPG"]


def test_a_photo_copied_with_its_predicted_labels_leads(tmp_path, scenes, edit_json):
    scenes.write("labelme", tmp_path / "photos")
    scenes.write("labelme", tmp_path / "kept")
    for change, folder in ({"imagePath": "../photos/a.JPG"}, "photos"), ({"sam_peft": {}}, "kept"):
        edit_json(tmp_path / "kept/a.json", lambda file, change=change: file.update(change))
        assert tmp_path / folder / "a.JPG" in [
            r.path for r in read_data(tmp_path / "kept").splits["train"]
        ]


def test_a_folder_for_each_sample(tmp_path, save):
    for number in range(1, 13):
        save(tmp_path / f"{number:02}/images/image.png", dots(200))
        save(tmp_path / f"{number:02}/masks/image.png", dots(*[255] * number))
    assert list(map(len, classes(read_data(tmp_path, "objects")))) == list(range(1, 13))


def test_each_mask_folder_has_its_own_class_list(tmp_path, masked):
    for who, listed in ("ann", "ripe\nunripe"), ("bo", "unripe\nripe"):
        masked(tmp_path / who, who, dots(1, 1, 2))
        (tmp_path / who / "classes.txt").write_text(f"background\n{listed}")
    ann, bo = map(sorted, classes(read_data(tmp_path, "objects")))
    assert (ann, bo) == (["ripe", "ripe", "unripe"], ["ripe", "unripe", "unripe"])


@pytest.mark.parametrize("first, white", [(1, 255), (1, 1), (70, 255)])
def test_binary_masks_beside_object_ids(tmp_path, masked, first, white):
    masked(tmp_path / "ann", "a", dots(*range(first, first + 6)))
    for name in "bcd":
        masked(tmp_path / "bo", name, dots(*[white] * 4))
    assert list(map(len, classes(read_data(tmp_path)))) == [6, 4, 4, 4]


@pytest.mark.parametrize("suffix", [".tif", ".png"])
def test_an_inverting_palette_does_not_turn_a_mask_inside_out(tmp_path, masked, suffix):
    pixels = dots(*[255] * 6)
    masked(tmp_path, "a", pixels)
    masked(tmp_path, "b", pixels).unlink()
    path = tmp_path / f"masks/b{suffix}"
    if suffix == ".tif":
        tifffile.imwrite(path, pixels, photometric="miniswhite")
    else:
        image = Image.fromarray(pixels).convert("P")
        image.putpalette([255 - value for value in range(256) for _ in "rgb"])
        image.save(path)
    records = read_data(tmp_path).splits["train"]
    assert [[i.mask.area for i in record.instances] for record in records] == [[4] * 6] * 2
    assert np.array_equal(read_image(path)[..., 0], 255 - pixels)  # as a photo, it looks as shown


def test_a_model_settles_where_a_class_list_starts(tmp_path, masked):
    masked(tmp_path, "a", dots(1, 1))
    (tmp_path / "classes.txt").write_text("ripe\nunripe")
    model = Legend("objects", ("ripe", "unripe"))
    assert classes(align(read_data(tmp_path, "objects", model=model), model)) == [["ripe"] * 2]
    cover = Legend("regions", ("ripe", "unripe"), (0, 1), None)
    assert read_data(tmp_path, "regions", model=cover).legend == cover
    masked(tmp_path, "a", np.tri(40, 60, dtype=np.uint8))  # 0 is too rare to be the background
    assert read_data(tmp_path, "regions", model=model).legend == cover


def test_numbers_may_be_part_of_class_names(tmp_path, scenes):
    scenes.write("yolo", tmp_path)
    (tmp_path / "data.yaml").unlink()
    (tmp_path / "classes.txt").write_text("1 seed pod\n2 seed pod\n")
    assert read_data(tmp_path).legend.classes == ("1 seed pod", "2 seed pod")


def test_a_via_attribute_in_words_leads_over_numbered_choices(tmp_path, scenes, edit_json):
    (path,) = scenes.write("via", tmp_path)
    quality = {"type": "radio", "options": {"3": "sharp"}}
    edit_json(path, lambda file: file.update(_via_attributes={"region": {"quality": quality}}))
    assert scenes.matches(read_data(tmp_path))


def test_via_choices_are_named_by_the_project(tmp_path, scenes):
    (path,) = scenes.write("via", tmp_path)
    text = path.read_text().replace('"leaf"', '"1"').replace(json.dumps("räv"), '"2"')
    path.write_text(text)
    assert any("One class" in note and "organ" in note for note in read_data(tmp_path).notes)
    organ = {"type": "dropdown", "options": {"1": "leaf", "2": "räv"}}
    path.write_text(
        json.dumps(json.loads(text) | {"_via_attributes": {"region": {"organ": organ}}})
    )
    assert scenes.matches(read_data(tmp_path))
