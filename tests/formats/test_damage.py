"""Seeded damage: each reading is right, or at least sound, or a clear error."""

import json

import numpy as np
import pytest
from PIL import Image

from sam_peft.errors import UserError
from sam_peft.formats import files, shapes
from sam_peft.formats.folders import read_data
from sam_peft.formats.images import read_image

WRONG = [None, "", "x", -1, 0, 1e300, 2**70, float("nan"), True, [], [[]], [1], {}, {"a": 1}]


def damaged(content, rng):
    at = rng.integers(len(content))
    return [
        content[:at],
        content[:at] + rng.bytes(1) + content[at + 1 :],
        content[:at] + content[at + rng.integers(1, 30) :],
        content[:at] + b"99999999999" + content[at:],
    ][rng.integers(4)]


def sound_or_refused(folder):
    try:
        data = read_data(folder)
    except UserError as error:
        assert str(folder) in str(error)
        return None
    for record in data.splits["train"]:
        for instance in record.instances:
            assert 0 <= instance.label < len(data.legend.classes)
            assert np.asarray(instance.mask).sum() == instance.mask.area > 0
            assert instance.mask.shape == record.shape
    return data


def test_damaged_bytes(tmp_path, scenes, kind):
    rng = np.random.default_rng(0)
    paths = [path for path in scenes.write(kind, tmp_path) if path.stat().st_size]
    for _ in range(60):
        path = paths[rng.integers(len(paths))]
        content = path.read_bytes()
        path.write_bytes(damaged(content, rng))
        data = sound_or_refused(tmp_path)
        assert data is None or path.suffix != ".png" or scenes.matches(data)
        path.write_bytes(content)


@pytest.mark.parametrize("kind", ["coco", "rle", "labelme", "via"])
def test_values_of_the_wrong_kind(tmp_path, scenes, kind):
    rng = np.random.default_rng(1)
    path = scenes.write(kind, tmp_path)[0]
    text = path.read_text()
    for _ in range(120):
        document = node = json.loads(text)
        while True:
            key = (list(node) if isinstance(node, dict) else range(len(node)))[
                rng.integers(len(node))
            ]
            if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.2:
                break
            node = node[key]
        node[key] = WRONG[rng.integers(len(WRONG))]
        if rng.random() < 0.1:
            del node[key]
        path.write_text(json.dumps(document))
        sound_or_refused(tmp_path)


@pytest.mark.parametrize("kind", ["coco", "labelme", "via"])
def test_a_cut_file_is_never_passed_over(tmp_path, scenes, kind):
    scenes.write("labelme", tmp_path / "test")
    path = scenes.write(kind, tmp_path / "train")[0]
    content = path.read_bytes()
    for length in (0, 3, 30, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match=path.name):
            read_data(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp", "webp"])
def test_damaged_images(tmp_path, suffix):
    rng, path = np.random.default_rng(2), tmp_path / f"a.{suffix}"
    Image.fromarray(rng.integers(0, 256, (9, 7, 3), np.uint8)).save(path)
    content = path.read_bytes()
    for _ in range(80):
        path.write_bytes(damaged(content, rng))
        try:
            image = read_image(path)
        except UserError as error:
            assert path.name in str(error)
        else:
            assert image.dtype == np.uint8 and image.shape[2] == 3


@pytest.mark.parametrize(
    "module, limit",
    [(shapes, "MAX_OBJECTS"), (shapes, "MAX_BOX_PIXELS"), (files, "MAX_LABEL_BYTES")],
)
def test_limits(tmp_path, scenes, kind, monkeypatch, module, limit):
    scenes.write(kind, tmp_path)
    monkeypatch.setattr(module, limit, 5)
    with pytest.raises(UserError, match="limit"):
        read_data(tmp_path)
