import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from sam_peft.datasets import sample
from sam_peft.errors import UserError

SMALL = {"train": 2, "test": 1, "size": (150, 200)}


def pictures(folder):
    return [path.read_bytes() for path in sorted(folder.glob("*/*.jpg"))]


def test_labels_are_separate_visible_pods(tmp_path):
    folder = sample.draw_sample(tmp_path / "pods", **SMALL)
    coco = COCO(folder / "train" / "annotations.json")
    assert len(coco.imgs) == 2
    for image in coco.imgs.values():
        masks = np.array([coco.annToMask(each) for each in coco.imgToAnns[image["id"]]])
        grey = np.asarray(Image.open(folder / "train" / image["file_name"]).convert("L"))
        assert 10 <= len(masks) <= 120 and masks.any((1, 2)).all() and masks.sum(0).max() == 1
        assert grey[masks.any(0)].mean() > grey[~masks.any(0)].mean() + 10


def test_the_seed_decides_and_no_scene_repeats(tmp_path):
    first, again, other = (
        pictures(sample.draw_sample(tmp_path / name, seed, 1, 1, (60, 80)))
        for name, seed in (("a", 0), ("b", 0), ("c", 1))
    )
    assert first == again and len({*first, *other}) == 4


def test_a_finished_folder_is_reused_and_a_failed_one_leaves_nothing(tmp_path, monkeypatch):
    folder = sample.draw_sample(tmp_path / "pods", 0, 1, 1, (60, 80))
    monkeypatch.setattr(sample._Scene, "photograph", lambda self: 1 / 0)
    assert sample.draw_sample(folder, 0, 1, 1, (60, 80)) == folder
    with pytest.raises(ZeroDivisionError):
        sample.draw_sample(tmp_path / "failed", 0, 1, 1, (60, 80))
    assert list(tmp_path.iterdir()) == [folder]
    with pytest.raises(UserError, match="another folder"):
        sample.draw_sample(folder, 1, 1, 1, (60, 80))


def test_a_users_folder_is_left_alone(tmp_path):
    (tmp_path / "mine.jpg").write_text("mine")
    with pytest.raises(UserError, match="another folder"):
        sample.draw_sample(tmp_path, **SMALL)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.jpg"]
