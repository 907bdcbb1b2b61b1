import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from sam_peft.errors import UserError
from sam_peft.inspection import inspect


@pytest.fixture
def data(tmp_path):
    for split in ("train", "test"):
        folder = tmp_path / "data" / split
        folder.mkdir(parents=True)
        Image.fromarray(np.zeros((40, 60, 3), np.uint8)).save(folder / "a.png")
        shapes = [
            {"label": "[b]pod", "shape_type": "rectangle", "points": [[x, 0], [x + width, 10]]}
            for x, width in ((0, 5), (20, 15))
        ]
        (folder / "a.json").write_text(json.dumps({"shapes": shapes, "imagePath": "a.png"}))
    return tmp_path / "data"


def test_prints_and_writes_what_was_read(data, capsys):
    for _ in range(2):  # Its own output, even inside the data, is no second labelling.
        inspect(data, data / "seen")
    printed = capsys.readouterr().out
    assert "train: 1 image of 60 x 40 px, 2 objects" in printed
    assert "[b]pod: 2 objects, area 50 to 150 px, median 100" in printed
    coco = COCO(data / "seen/annotations.json")
    assert [image["file_name"] for image in coco.imgs.values()] == ["train/a.png", "test/a.png"]
    assert [coco.annToMask(a).sum() for a in coco.imgToAnns[1]] == [50, 150]
    assert np.asarray(Image.open(data / "seen/overlays/test/a.jpg")).any()


def test_problems_follow_what_could_be_read(data, capsys):
    (data / "train/b.json").write_text(json.dumps({"shapes": [], "imagePath": "b.png"}))
    with pytest.raises(UserError, match=r"b\.png is missing"):
        inspect(data)
    assert "2 objects" in capsys.readouterr().out


def test_never_writes_over_an_input_or_another_file(data, tmp_path):
    inspect(data, tmp_path / "first")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/annotations.json").write_text("{}")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for source, out in [(data, data), (data, "mine"), ("first/annotations.json", "first")]:
        with pytest.raises(UserError, match="--out"):
            inspect(tmp_path / source, tmp_path / out, task="regions")
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_second_run_drops_its_outdated_overlays_and_keeps_edits(data, tmp_path):
    out = tmp_path / "seen"
    inspect(data, out)
    (out / "overlays/test/mine.jpg").write_text("mine")
    (data / "test/a.json").write_text((data / "test/a.json").read_text().replace("a.png", "b.png"))
    for suffix in ".json", ".png":
        (data / f"test/a{suffix}").rename(data / f"test/b{suffix}")
    inspect(data, out)
    assert sorted(path.name for path in out.glob("overlays/test/*")) == ["b.jpg", "mine.jpg"]
    edited = (out / "annotations.json").read_text().replace("[b]pod", "pod")
    (out / "annotations.json").write_text(edited)
    with pytest.raises(UserError, match="has been edited"):
        inspect(data, out)
    assert (out / "annotations.json").read_text() == edited
    assert (out / "overlays/test/b.jpg").exists()


def test_loads_no_model_library(data, tmp_path):
    code = (
        "import sys; from sam_peft.inspection import inspect; inspect(*sys.argv[1:]);"
        "assert not {'torch', 'mmengine'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, data, tmp_path / "out"], check=True)
