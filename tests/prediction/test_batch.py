import csv
import json
import os
import shutil
import weakref

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from sam_peft.errors import UserError
from sam_peft.formats.folders import read_data
from sam_peft.formats.records import Legend
from sam_peft.prediction.batch import predict_images
from tests.drawn_results import Threshold, box, photograph, row
from tests.two_ranks import run_ranks


@pytest.fixture
def photos(tmp_path):
    """Image N has N ripe objects, and the last one an unripe one as well."""
    for count in range(5):
        extra = [box(0, 60, 30, 10, 1)] * (count == 4)
        photograph(tmp_path / "photos" / f"{count}.png", row(count) + extra)
    return tmp_path / "photos"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    return {n: p.read_bytes() for n, p in files.items() if p.is_file() and ".sam_peft" not in n}


def test_every_file_tells_the_same_story(photos, out):
    assert predict_images(Threshold(), [photos], out, pixel_size=0.5, labelme=True) == []
    counts = [tuple(line.values()) for line in table(out / "counts.csv")]
    assert counts[:2] == [("0.png", "ripe", "0"), ("0.png", "unripe", "0")]
    assert [int(count) for *_, count in counts] == [0, 0, 1, 0, 2, 0, 3, 0, 4, 1]
    objects, coco = table(out / "objects.csv"), COCO(out / "annotations.json")
    assert list(objects[0].values()) == [
        *("1.png", "1", "ripe", "0.9", "8", "4", "2", "4.5", "6", "", "False", "mm")
    ]
    assert len(coco.imgs) == len(list((out / "overlays").iterdir())) == 5
    for line, annotation in zip(objects, coco.anns.values(), strict=True):
        assert coco.imgs[annotation["image_id"]]["file_name"] == line["image"]
        assert coco.cats[annotation["category_id"]]["name"] == line["class"]
        mask = np.asarray(Image.open(out / "masks" / line["image"])) == int(line["id"])
        assert np.array_equal(coco.annToMask(annotation), mask)
        assert np.asarray(Image.open(photos / line["image"])).any(2)[mask].all()
        assert mask.sum() / 4 == float(line["area"])
    assert [line["image"][0] for line in table(out / "label_next.csv")] == list("43210")
    mended = read_data(out / "labelme").splits["train"]
    assert [len(record.instances) for record in mended] == [0, 1, 2, 3, 5]


def test_regions_get_areas_shares_and_their_class_values(photos, out):
    predict_images(Threshold(Legend("regions", ("a", "b"), (7, 9))), [photos / "4.png"], out)
    assert [list(line.values()) for line in table(out / "objects.csv")] == [
        ["4.png", "a", "176", "0.009166667", "px"],
        ["4.png", "b", "300", "0.015625", "px"],
    ]
    assert [line["count"] for line in table(out / "counts.csv")] == ["4", "1"]
    assert set(np.unique(Image.open(out / "masks" / "4.png"))) == {0, 7, 9}


def test_unreadable_images_are_reported_and_the_rest_done(photos, out):
    predict_images(Threshold(), [photos], out)
    (photos / "2.png").write_text("not a picture")
    (photos / "link.png").symlink_to(photos / "gone.png")
    first, second = predict_images(Threshold(), [photos], out)
    assert "2.png" in first and "link.png" in second
    assert {line["image"][0] for line in table(out / "counts.csv")} == set("0134")
    assert not (out / "masks" / "2.png").exists()
    assert first in (out / "report.html").read_text(encoding="utf-8")
    assert len(predict_images(Threshold(), [photos / "2.png"], out)) == 1
    assert table(out / "counts.csv") == []


def test_another_commands_hidden_folder_does_not_open_a_users_masks(photos, out):
    photograph(out / "masks/mine.png", row(1))
    (out / ".sam_peft/test").mkdir(parents=True)
    with pytest.raises(UserError, match="not from a prediction"):
        predict_images(Threshold(), [photos], out)


def test_like_names_stay_apart_and_odd_names_stay_text(tmp_path, out):
    names = ["a/x.png", "b/x.png", "b/x.jpg", "b/X.jpg.png", "b/=1+1.png", 'b/<b>é,".png']
    for count, name in enumerate(names):
        photograph(tmp_path / name, row(count))
    predict_images(Threshold(Legend("objects", ("@pod",))), [tmp_path / "a", tmp_path / "b"], out)
    counts = table(out / "counts.csv")
    by_count = {int(line["count"]): line["image"] for line in counts}
    assert len(set(by_count.values())) == 6 and counts[0]["class"] == "'@pod"
    assert (by_count[4], by_count[5]) == ("'=1+1.png", '<b>é,".png')
    masks = (out / "masks").rglob("*.png")
    assert sorted(np.asarray(Image.open(mask)).max() for mask in masks) == list(range(6))


def test_a_stopped_run_continues_to_the_same_files(photos, out, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        predict_images(Threshold(stop_at=4), [photos], out)
    (out / "masks" / ".partial-1-3.png").write_text("left by a kill")
    predict_images(model := Threshold(), [photos], out)
    predict_images(Threshold(), [photos], tmp_path / "unbroken")
    assert model.calls == 2 and contents(out) == contents(tmp_path / "unbroken")


def test_a_continued_run_keeps_the_folders_in_names_that_clash(tmp_path, out):
    plots = [tmp_path / "wet", tmp_path / "dry"]
    for count, plot in enumerate(plots):
        for number in range(2):
            photograph(plot / f"{number}.png", row(2 * count + number))
    with pytest.raises(KeyboardInterrupt):
        predict_images(Threshold(stop_at=3), plots, out)
    predict_images(Threshold(), plots, out)
    predict_images(Threshold(), plots, tmp_path / "unbroken")
    assert contents(out) == contents(tmp_path / "unbroken") and "masks/dry/1.png" in contents(out)


def test_missing_files_are_written_from_the_earlier_result(photos, out, tmp_path):
    predict_images(Threshold(suggested_scale=2), [photos], out)
    shutil.rmtree(out / "overlays")
    predict_images(model := Threshold(), [photos], out, labelme=True)
    predict_images(Threshold(suggested_scale=2), [photos], tmp_path / "once", labelme=True)
    assert model.calls == 0 and contents(out) == contents(tmp_path / "once")


@pytest.mark.parametrize("identity", ["first", "second"])
def test_photos_sorted_into_folders_get_their_longer_names(photos, out, tmp_path, identity):
    predict_images(Threshold(), [photos], out, labelme=True)
    (photos / "wet").mkdir()
    for name in "1.png", "2.png":
        (photos / name).rename(photos / "wet" / name)
    for folder in out, tmp_path / "new":
        predict_images(Threshold(identity=identity), [photos], folder, labelme=True)
    assert contents(out) == contents(tmp_path / "new") and "masks/wet/1.png" in contents(out)
    (photos / "wet").rename(photos / "dry")
    for folder in out, tmp_path / "newer":
        predict_images(Threshold(identity="third"), [photos], folder, labelme=True)
    assert contents(out) == contents(tmp_path / "newer") and "masks/dry/1.png" in contents(out)


def test_no_label_file_goes_that_would_not_come_back(photos, out, tmp_path):
    plot = shutil.copytree(photos, tmp_path / "all" / "wet")
    predict_images(Threshold(), [plot], out, labelme=True)
    labels = contents(out / "labelme")
    predict_images(Threshold(), [plot.parent], out)
    assert contents(out / "labelme") == labels
    shutil.copytree(photos, tmp_path / "best" / "copies")
    predict_images(Threshold(), [tmp_path / "best"], out, labelme=True)
    assert contents(out / "labelme").keys() == labels.keys()


def test_a_photo_whose_labels_were_mended_or_weeded_keeps_its_name(photos, out, tmp_path):
    (tmp_path / "all").mkdir()
    plot = photos.rename(tmp_path / "all" / "wet")
    predict_images(Threshold(), [plot], out, labelme=True)
    (out / "labelme" / "1.json").write_text("mended")
    (out / "labelme" / "2.json").unlink()
    predict_images(Threshold(), [plot.parent], out, labelme=True)
    labels = {name for name in contents(out) if name.startswith("labelme/")}
    assert labels == {f"labelme/{stem}.json" for stem in ("1", "wet/0", "wet/3", "wet/4")}
    assert (out / "labelme" / "1.json").read_text() == "mended"


def test_label_files_that_a_run_removed_are_written_on_request(photos, out):
    predict_images(Threshold(), [photos], out, labelme=True)
    for labelme in False, True:
        predict_images(Threshold(), [photos], out, scale=2, labelme=labelme)
    assert len(list((out / "labelme").iterdir())) == 5
    shutil.rmtree(out / "labelme")
    for given in photos / "1.png", photos:
        predict_images(Threshold(), [given], out, scale=2, labelme=True)
    assert len(list((out / "labelme").iterdir())) == 5


def test_images_that_one_class_fills_get_their_report(tmp_path, out):
    for shape in (120, 160), (130, 170), (333, 217), (101, 199), (257, 123):
        whole = box(0, 0, *shape[::-1], shape=shape)
        photograph(tmp_path / "crops" / f"{shape[0]}.png", [whole], shape)
    land = Threshold(Legend("regions", ("forest", "water"), (0, 1), None))
    predict_images(land, [tmp_path / "crops"], out)
    assert "Share of forest" in (out / "report.html").read_text(encoding="utf-8")


def test_only_changed_images_and_missing_files_are_done_again(photos, out):
    predict_images(Threshold(), [photos], out)
    photograph(photos / "1.png", row(7))
    (out / "masks" / "3.png").unlink()
    predict_images(model := Threshold(), [photos], out, pixel_size=2, unit="cm")
    assert model.calls == 1 and (out / "masks" / "3.png").exists()
    assert table(out / "counts.csv")[2]["count"] == "7"
    assert {line["unit"] for line in table(out / "objects.csv")} == {"cm"}


@pytest.mark.parametrize(("identity", "scale"), [("second", None), ("first", 2)])
def test_two_models_or_scales_never_mix(photos, out, identity, scale):
    predict_images(Threshold(), [photos], out, labelme=True)
    before = contents(out)
    with pytest.raises(UserError, match="another model, scale or precision"):
        predict_images(Threshold(identity=identity), [photos / "1.png"], out, scale=scale)
    assert contents(out) == before
    with pytest.raises(KeyboardInterrupt):
        predict_images(Threshold(identity=identity, stop_at=2), [photos], out, scale=scale)
    assert set(contents(out)) == {"masks/0.png", "overlays/0.jpg"}
    predict_images(model := Threshold(), [photos], out)
    assert model.calls == 5


@pytest.mark.parametrize(
    "name", ["labelme/2.json", "masks/2.png", "counts.csv", "annotations.json"]
)
def test_edited_files_are_never_lost(photos, out, name):
    predict_images(Threshold(), [photos], out, labelme=True)
    (out / name).write_text("mended")
    before = contents(out)
    with pytest.raises(UserError, match="has been edited"):
        predict_images(model := Threshold(identity="second"), [photos], out)
    assert model.calls == 0 and contents(out) == before


def test_an_edited_label_file_does_not_hold_up_the_other_images(photos, out):
    predict_images(Threshold(), [photos], out, labelme=True)
    (out / "labelme" / "2.json").write_text("mended")
    shutil.rmtree(out / "overlays")
    photograph(photos / "new.png", row(1))
    predict_images(Threshold(), [photos], out, labelme=True)
    assert (out / "labelme" / "2.json").read_text() == "mended"
    assert len(list((out / "overlays").iterdir())) == 6


def test_unchecked_label_files_stay_deleted_unless_their_whole_folder_is(photos, out):
    predict_images(Threshold(), [photos], out, labelme=True)
    for name in "1", "3":
        (out / "labelme" / f"{name}.json").unlink()
    (out / "masks" / "3.png").unlink()
    photograph(photos / "new.png", row(1))
    predict_images(Threshold(), [photos], out, labelme=True)
    assert {path.stem for path in (out / "labelme").iterdir()} == {"0", "2", "4", "new"}
    shutil.rmtree(out / "labelme")
    predict_images(Threshold(), [photos], out, labelme=True)
    assert len(list((out / "labelme").iterdir())) == 6


def test_a_later_folder_with_the_same_names_gets_its_own_files_and_counts(tmp_path, out):
    for day, count in ("may", 3), ("june", 7):
        path = photograph(tmp_path / day / "plate.bmp", row(count))
        os.utime(path, (1e9, 1e9))  # as from one archive, with one size and time
    for day, name, count, calls in [
        ("may", "plate.bmp", "3", 1),
        ("june", "june/plate.bmp", "7", 1),
        ("june", "june/plate.bmp", "7", 0),
        ("may", "plate.bmp", "3", 0),
    ]:
        predict_images(model := Threshold(), [tmp_path / day], out)
        assert table(out / "counts.csv")[0] == {"image": name, "class": "ripe", "count": count}
        assert model.calls == calls
    masks = [Image.open(out / "masks" / name) for name in ("plate.png", "june/plate.png")]
    assert [np.max(mask) for mask in masks] == [3, 7]


def test_moved_and_copied_photos_are_known_again(photos, out, tmp_path):
    predict_images(Threshold(), [photos], out, labelme=True)
    (out / "labelme" / "2.json").write_text("mended")
    (out / "labelme" / "3.json").unlink()
    os.utime(photos / "2.png", (1e9, 1e9))
    os.utime(photos / "3.png", (1e9, 1e9))
    predict_images(model := Threshold(), [photos.rename(tmp_path / "may")], out, labelme=True)
    assert model.calls == 0 and (out / "labelme" / "2.json").read_text() == "mended"
    (out / "labelme" / "2.json").unlink()
    labelled = read_data(out / "labelme").splits["train"]
    assert [record.path for record in labelled] == [tmp_path / f"may/{n}.png" for n in "014"]

    photograph(tmp_path / "may/1.png", row(6))
    photograph(photos / "4.png", row(7))  # a new photo, where another used to be
    for model in Threshold(), Threshold(identity="second"):
        predict_images(model, [tmp_path / "may", photos], out)
        ripe = {line["image"]: line["count"] for line in table(out / "counts.csv")[::2]}
        assert (ripe["1.png"], ripe["4.png"], ripe["photos/4.png"]) == ("6", "4", "7")


def test_names_follow_swapped_folders_and_another_file_format(tmp_path, out):
    for plot, count in ("wet", 1), ("dry", 5):
        os.utime(photograph(tmp_path / "plots" / plot / "a.bmp", row(count)), (1e9, 1e9))

    def counts(identity):
        predict_images(Threshold(identity=identity), [tmp_path / "plots"], out)
        return {line["image"]: line["count"] for line in table(out / "counts.csv")[::2]}

    assert counts("first") == {"wet/a.bmp": "1", "dry/a.bmp": "5"}
    for old, new in ("wet", "spare"), ("dry", "wet"), ("spare", "dry"):
        (tmp_path / "plots" / old).rename(tmp_path / "plots" / new)
    assert counts("first") == {"wet/a.bmp": "5", "dry/a.bmp": "1"}
    (tmp_path / "plots/dry/a.bmp").unlink()
    photograph(tmp_path / "plots/dry/a.png", row(2))
    assert counts("first") == counts("second") == {"wet/a.bmp": "5", "dry/a.png": "2"}


def test_an_image_keeps_its_name_and_label_file_beside_a_new_namesake(photos, out, tmp_path):
    predict_images(Threshold(), [photos], out, labelme=True)
    (out / "labelme" / "3.json").unlink()
    for name in "2", "3":
        photograph(tmp_path / "more" / f"{name}.png", row(6))
    predict_images(Threshold(), [photos, tmp_path / "more"], out, labelme=True)
    assert {"2.png", "more/2.png"} < {line["image"] for line in table(out / "counts.csv")}
    labelled = read_data(out / "labelme").splits["train"]
    assert [len(record.instances) for record in labelled] == [6, 6, 0, 1, 2, 5]


@pytest.mark.parametrize("theirs", ["annotations.json", "masks/other.png", "report.html"])
def test_a_labelled_folder_is_no_place_for_results(photos, theirs):
    root = photos.parent
    (root / theirs).parent.mkdir(exist_ok=True)
    (root / theirs).write_text("labels")
    before = sorted(root.rglob("*"))
    for given, out in ((photos, photos), (photos, root), (photos, photos / "0.png")):
        with pytest.raises(UserError, match="--out"):
            predict_images(Threshold(), [given], out)
    assert sorted(root.rglob("*")) == before and (root / theirs).read_text() == "labels"


def test_results_inside_the_input_folder_are_not_taken_for_input(photos):
    for _ in range(2):
        predict_images(Threshold(), [photos], photos / "results")
    assert len(table(photos / "results" / "counts.csv")) == 10
    with pytest.raises(UserError, match="where results would go"):
        predict_images(Threshold(), [photos / "results" / "masks"], photos / "results")


def test_a_second_run_into_a_busy_folder_is_refused(photos, out):
    class Intruding(Threshold):
        def __call__(self, image, scale=None):
            with pytest.raises(UserError, match="Another prediction"):
                predict_images(Threshold(identity="second"), [photos], out)
            return super().__call__(image)

    assert predict_images(Intruding(), [photos / "1.png"], out) == []


def test_a_failed_write_fails_the_run(photos, out, monkeypatch):
    def full_disk(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr("sam_peft.prediction.output.write_mask_image", full_disk)
    with pytest.raises(OSError, match="No space"):
        predict_images(Threshold(), [photos / "1.png"], out)
    assert not (out / "counts.csv").exists()


def test_a_suggested_scale_is_logged_and_reported_also_after_a_stop(photos, out, caplog):
    with pytest.raises(KeyboardInterrupt):
        predict_images(Threshold(suggested_scale=0.48, stop_at=4), [photos], out)
    predict_images(Threshold(notes=("Trained on drawings.",)), [photos], out)
    report = (out / "report.html").read_text(encoding="utf-8")
    assert "Trained on drawings." in report
    assert all("3 of 5" in text and "--scale 0.48" in text for text in (caplog.text, report))


def test_images_and_results_are_let_go(tmp_path, out):
    held = []

    class Watching(Threshold):
        def __call__(self, image, scale=None):
            assert sum(each() is not None for each in held) <= 6
            result = super().__call__(image)
            held.extend([weakref.ref(image), weakref.ref(result.instances[0])])
            return result

    paths = [photograph(tmp_path / f"{index}.png", row(1)) for index in range(12)]
    predict_images(Watching(), paths, out)
    assert len(held) == 24


RANK = """
import json, sys
from sam_peft.prediction.batch import predict_images
from drawn_results import Threshold
model = Threshold()
failed = predict_images(model, [sys.argv[1]], sys.argv[2])
print(json.dumps([model.calls, failed]))
"""


def test_two_ranks_write_what_one_process_does(photos, out, tmp_path):
    (photos / "2.png").write_text("not a picture")
    failed = predict_images(Threshold(), [photos], tmp_path / "alone")
    outputs = run_ranks(RANK, photos, out)
    assert [json.loads(text) for text in outputs] == [[2, failed], [2, []]]
    assert contents(out) == contents(tmp_path / "alone")
