import cv2
import numpy as np
import pytest
from PIL import Image

from sam_peft.errors import UserError
from sam_peft.formats.folders import read_data
from sam_peft.formats.mask import Mask
from sam_peft.formats.mask_images import write_mask_image
from sam_peft.formats.records import Instance, Legend, Record


def blocks(values, dtype=np.uint8):
    """Separate 4 x 4 squares of the given values."""
    canvas = np.zeros((8 * (len(values) // 20 + 1), 160), dtype)
    for n, value in enumerate(values):
        canvas[n // 20 * 8 + 2 :, n % 20 * 8 + 2 :][:4, :4] = value
    return canvas


@pytest.fixture
def read(tmp_path, save):
    def read(*masks, names=None, task=None, suffix="png"):
        for n, mask in enumerate(masks):
            save(tmp_path / f"images/{n}.jpg", mask.shape[:2])
            save(tmp_path / f"masks/{n}.{suffix}", mask)
        if names:
            (tmp_path / names[0]).write_text(names[1], encoding="utf-8")
        return read_data(tmp_path, task)

    return read


def areas(data):
    return [[i.mask.area for i in record.instances] for record in data.splits["train"]]


@pytest.mark.parametrize("value", [1, 255])
def test_binary_masks_are_objects_from_five_parts(read, value):
    assert read(blocks([value] * 4)).legend == Legend("regions", ("foreground",), (value,), 0)
    assert areas(read(blocks([value] * 4), task="objects")) == [[16] * 4]
    assert areas(read(blocks([value] * 5))) == [[16] * 5]
    assert areas(read(blocks([value] * 5), task="regions")) == [[80]]


@pytest.mark.parametrize("dtype, suffix", [(np.uint16, "png"), (np.int32, "tif"), ("f4", "tif")])
def test_more_than_255_ids(read, dtype, suffix):
    assert areas(read(blocks(range(1, 301), dtype), suffix=suffix)) == [[16] * 300]


def test_touching_ids_stay_apart(read):
    ids = np.repeat([[0, 1, 2, 3]], 5, axis=1).repeat(5, axis=0).astype(np.uint8)
    data = read(ids, ids.clip(0, 2))
    assert (data.legend.classes, areas(data)) == (("object",), [[25] * 3, [25, 50]])


def test_255_is_ignored_beside_small_values_only(read):
    data = read(blocks([1, 1, 2, 255]))
    assert data.legend.values == (1, 2) and data.splits["train"][0].ignore[0].area == 16
    assert read(blocks([128, 128, 255])).legend.values == (128, 255)


@pytest.mark.parametrize(
    "name, text, values, background",
    [
        ("classes.txt", "a\nb\n", (1, 2), 0),
        ("classes.txt", "\ufeffa\r\nb\r\n\r\n", (1, 2), 0),
        ("classes.txt", "a\nb\n", (100, 255), 0),
        ("class_names.txt", "_background_\na\nb\nunused", (1, 2), 0),
        ("labels.txt", "__ignore__\n_background_\na\nb", (1, 2), 0),
        ("classes.txt", "7 a\n9 b", (7, 9), 0),
        ("classes.txt", "255 background\n0 a\n9 b", (0, 9), 255),
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, a\n2, b", (1, 2), 0),
    ],
)
def test_class_lists(read, name, text, values, background):
    mask = np.array([background, *values], np.uint8)[blocks([1, 2, 2])]
    data = read(mask, names=(name, text))
    assert data.legend == Legend("regions", ("a", "b"), values, background)
    assert areas(data) == [[16, 32]]


def test_values_that_the_list_lacks_are_refused(read):
    with pytest.raises(UserError, match=r"lacks: \[5\]"):
        read(blocks([1, 1, 2, 2, 5, 5]), names=("classes.txt", "a\nb"))


def test_colours(read):
    colours = np.array([(0, 0, 0), (0, 200, 0), (9, 9, 250)], np.uint8)
    masks = colours[blocks([1, 2, 2])], colours[blocks([0])]
    assert read(*masks).legend.classes == ("colour #00c800", "colour #0909fa")
    text = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nsea:9,9,250::\nwood:0,200,0::"
    data = read(*masks, names=("labelmap.txt", text))
    assert data.legend == Legend("regions", ("sea", "wood"), ((9, 9, 250), (0, 200, 0)), (0, 0, 0))


def test_palettes_in_another_order_mean_the_same(tmp_path, save):
    for name, order in (("a", [0, 1]), ("b", [1, 0])):
        save(tmp_path / f"{name}.jpg", (8, 160))
        image = Image.fromarray(np.array(order, np.uint8)[blocks([1, 1])])
        image.putpalette(np.array([(0, 0, 0), (200, 0, 0)])[order].ravel().tolist())
        image.save(tmp_path / f"{name}_mask.png")
    assert areas(read_data(tmp_path)) == [[32], [32]]


def test_transparent_is_background(read):
    mask = np.zeros((8, 160, 4), np.uint8)
    mask[..., 3] = blocks([255, 255])
    assert areas(read(mask)) == [[32]]


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_soft_edges_are_cut(read, suffix):
    disc = cv2.circle(np.zeros((80, 80), np.uint8), (40, 40), 25, 255, -1, cv2.LINE_AA)
    assert areas(read(disc, suffix=suffix)) == [[pytest.approx((disc > 127).sum(), rel=0.01)]]


def test_masks_that_are_pictures_are_refused(read):
    rng = np.random.default_rng(0)
    with pytest.raises(UserError, match=r"0\.png"):
        read(rng.integers(0, 256, (40, 40, 3), np.uint8))
    with pytest.raises(UserError, match="limit"):
        read(rng.integers(0, 256, (400, 400, 3), np.uint8))


@pytest.mark.parametrize(
    "photo, mask",
    [
        ("A.JPG", "a_Mask.PNG"),
        ("a.tif", "a_cp_masks.png"),
        ("7_sat.jpg", "7_mask.png"),
        ("img/img_01.png", "gt/mask_01.png"),
        ("x/images/a.jpg", "x/masks/a.jpg.png"),
        ("leaf_segmentation/images/a.png", "leaf_segmentation/masks/a.png"),
        ("Input/a.jpg", "Task1_GroundTruth/a_segmentation.png"),
    ],
)
def test_layouts(tmp_path, save, photo, mask):
    save(tmp_path / photo, (8, 160))
    save(tmp_path / mask, blocks([255]))
    (record,) = read_data(tmp_path).splits["train"]
    assert (record.path, record.instances[0].mask.area) == (tmp_path / photo, 16)


@pytest.mark.parametrize("count", [0, 3, 300, 66_000])
def test_written_ids(tmp_path, count):
    dot, shape = np.ones((1, 1), bool), (300, 300)
    dots = [Instance(Mask(dot, n % 300, n // 300, shape)) for n in range(count)]
    write_mask_image(
        tmp_path / "a.png", Legend("objects", ("a",)), Record(tmp_path, "", shape, dots)
    )
    ids = np.asarray(Image.open(tmp_path / "a.png"))
    ids = ids @ (65536, 256, 1) if ids.ndim == 3 else ids
    assert ids.ravel().tolist() == [*range(1, count + 1), *[0] * (90_000 - count)]


@pytest.mark.parametrize(
    "values", [[0, 255, 255], [0, 1, 2], [1, 2, 3], [(0, 0, 0), (0, 9, 0), (200, 0, 0)]]
)
def test_written_regions_equal_the_training_mask(tmp_path, read, values):
    mask = np.array(values, np.uint8)[blocks([1, 2, 2])]
    data = read(mask)
    write_mask_image(tmp_path / "out.png", data.legend, data.splits["train"][0])
    assert np.array_equal(Image.open(tmp_path / "out.png"), mask)


@pytest.mark.parametrize("value", [1, 255])
def test_a_list_that_fits_the_values_names_0_too(read, value):
    data = read(blocks([value]), names=("classes.txt", "soil\ncrop"))
    assert data.legend == Legend("regions", ("soil", "crop"), (0, value), None)
