"""Small folders in the layouts of the benchmarks' downloads, prepared and read back."""

import numpy as np
import pytest
from PIL import Image

from sam_peft.errors import UserError
from sam_peft.formats.benchmarks import prepare
from sam_peft.formats.folders import read_data

PHOTO = np.full((24, 36, 3), 90, np.uint8)
LEFT = np.broadcast_to(np.arange(36) < 9, (24, 36)).astype(np.uint8)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def prepared(name, root):
    """Each image's split, and the share of it that each class covers."""
    prepare(name, root / "download", root / "out", size=20, shots=1)
    data = read_data(root / "out", "regions")
    records = [(split, record) for split, own in data.splits.items() for record in own]
    shares = {
        record.path.stem: {
            data.legend.classes[i.label]: i.mask.area / 400 for i in record.instances
        }
        for _, record in records
    }
    return {record.path.stem: split for split, record in records}, shares


def test_isic(tmp_path):
    root = tmp_path / "download"
    kinds = {f"ISIC_000000{n}": ["nevus", "melanoma"][n % 2] for n in range(5)}
    for name in kinds:
        save(root / f"ISIC2018_Task1-2_Training_Input/{name}.jpg", PHOTO)
        save(root / f"ISIC2018_Task1_Training_GroundTruth/{name}_segmentation.png", LEFT * 255)
    with pytest.raises(UserError, match=r"no class_id\.csv"):
        prepared("isic", tmp_path)
    (root / "class_id.csv").write_text(
        "ID,Class\n" + "".join(f"{n},{k}\n" for n, k in kinds.items())
    )
    splits, shares = prepared("isic", tmp_path)
    assert shares == {name: {kind: 0.25} for name, kind in kinds.items()}
    assert sorted(kinds[name] for name in kinds if splits[name] == "train") == ["melanoma", "nevus"]


def test_chest_xray(tmp_path):
    for copy in "Lung Segmentation", "data/Lung Segmentation":
        root = tmp_path / "download" / copy
        for name in "CHNCXR_0001_0", "CHNCXR_0002_1", "CHNCXR_0003_0", "MCUCXR_0001_0":
            save(root / f"CXR_png/{name}.png", PHOTO[..., 0])
        for name in "CHNCXR_0001_0_mask", "CHNCXR_0002_1_mask", "MCUCXR_0001_0":
            save(root / f"masks/{name}.png", LEFT * 255)
    splits, shares = prepared("chest_xray", tmp_path)
    assert shares == {"CHNCXR_0001_0": {"lung": 0.25}, "CHNCXR_0002_1": {"lung": 0.25}}
    assert sorted(splits.values()) == ["test", "train"]


def test_deepglobe(tmp_path):
    mask = np.full((60, 60, 3), (250, 255, 3), np.uint8)
    mask[:10, :5] = 0, 0, 255
    mask[10:20, 20:22] = 0, 255, 255
    mask[20:30, :5] = 0  # unknown
    mask[40, 40:44] = 0, 255, 0  # too little
    for scene in "119", "266":
        save(tmp_path / f"download/train/{scene}_sat.jpg", mask)
        save(tmp_path / f"download/train/{scene}_mask.png", mask)
    save(tmp_path / "download/valid/7_sat.jpg", mask)
    splits, shares = prepared("deepglobe", tmp_path)
    assert shares.keys() == {"119_00", "119_12", "266_00", "266_12"}
    assert shares["119_00"] == {"water": 0.5, "agriculture": 0.5}
    assert shares["119_12"] == {"urban": 0.2, "agriculture": 0.8}
    assert splits["119_00"] == splits["119_12"] != splits["266_00"]


def test_fss(tmp_path):
    root = tmp_path / "download/fewshot_data/fewshot_data"
    classes = ["abe's_flyingfish", *(f"bus{n}" for n in range(70))]
    for name in *classes, "acorn":
        for number, level in (1, 255), (10, 1):
            save(root / f"{name}/{number}.jpg", PHOTO)
            save(root / f"{name}/{number}.png", np.dstack([LEFT * level] * 3))
    (tmp_path / "download/fss_test_set.txt").write_text("\n".join(classes))
    _, shares = prepared("fss", tmp_path)
    assert shares == {f"{name}_{n}": {name: 0.25} for name in classes for n in (1, 10)}


def test_voc(tmp_path):
    root = tmp_path / "download/VOCdevkit/VOC2012"
    (root / "SegmentationClass").mkdir(parents=True)
    for name, value in ("2007_000032", 1), ("2007_000039", 20):
        save(root / f"JPEGImages/{name}.jpg", PHOTO)
        save(root / f"SegmentationObject/{name}.png", LEFT)
        mask = Image.fromarray(LEFT * value + LEFT[:, ::-1] * 255)
        mask.putpalette(np.random.default_rng(0).bytes(768))
        mask.save(root / f"SegmentationClass/{name}.png")
    splits, shares = prepared("voc", tmp_path)
    assert shares == {"2007_000032": {"aeroplane": 0.25}, "2007_000039": {"tvmonitor": 0.25}}
    assert set(splits.values()) == {"train"}
    assert read_data(tmp_path / "out", "regions").splits["train"][0].ignore[0].area == 100


def test_nothing_is_overwritten_or_left_half_done(tmp_path):
    save(tmp_path / "download/masks/a_mask.png", LEFT)
    (tmp_path / "download/a.png").write_text("damaged")
    with pytest.raises(UserError, match="not empty"):
        prepare("chest_xray", tmp_path / "download", tmp_path)
    with pytest.raises(UserError, match=r"a\.png"):
        prepare("chest_xray", tmp_path / "download", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["download"]
