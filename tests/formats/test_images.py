import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from sam_peft.errors import UserError
from sam_peft.formats.images import find_images, image_shape, read_image
from sam_peft.formats.levels import shared_levels

RGB = np.random.default_rng(0).integers(0, 256, (24, 36, 3), np.uint8)
GREY = RGB[..., :1].repeat(3, axis=2)


def close(found, expected, tolerance=1):
    assert found.dtype == np.uint8 and found.flags.c_contiguous and found.shape == expected.shape
    return np.abs(found.astype(int) - expected).max() <= tolerance


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.JPG", "a.webp", "a.tif", "lzw.tif"])
def test_images_are_upright(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / name
    Image.fromarray(RGB).save(path, exif=exif, compression="tiff_lzw" if "lzw" in name else None)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert close(read_image(path), expected, 0)
    assert image_shape(path) == expected.shape[:2]
    with Image.open(path) as image:
        assert close(read_image(image), expected, 0)


@pytest.mark.parametrize(
    "mode, suffix",
    [("RGBA", "png"), ("CMYK", "tif"), ("P", "png"), ("P", "tif"), ("LA", "png"), ("LA", "tif"),
     ("L", "bmp"), ("1", "png"), ("1", "tif"), ("CMYK", "jpg")],
)  # fmt: skip
def test_modes(tmp_path, mode, suffix):
    path = tmp_path / f"é.{suffix}"
    Image.fromarray(RGB).convert(mode).save(path)
    with Image.open(path) as image:
        assert close(read_image(path), np.asarray(image.convert("RGB")), 0)


@pytest.mark.parametrize("top", [1.0, 255.0, 255, 1023, 4095, 65535])
def test_deep_arrays_and_files_look_like_their_8_bit_copy(tmp_path, top):
    deep = RGB / 255 * top
    deep = deep.astype(np.float32) if isinstance(top, float) else np.rint(deep).astype(np.uint16)
    assert close(read_image(deep), RGB)
    tifffile.imwrite(tmp_path / "planar.tif", deep.transpose(2, 0, 1), imagej=True)
    assert close(read_image(tmp_path / "planar.tif"), RGB)
    for name in ("a.tif", "a.png")[: 1 if isinstance(top, float) else 2]:
        cv2.imwrite(str(tmp_path / name), deep[..., ::-1])
        assert close(read_image(tmp_path / name), RGB)
        cv2.imwrite(str(tmp_path / name), deep[..., 0])
        assert close(read_image(tmp_path / name), GREY)


def test_narrow_ranges_are_stretched_and_missing_values_are_black():
    heat = RGB[..., 0] / 255 * 9 + 290
    heat[0, 0] = np.nan
    expected = GREY.copy()
    expected[0, 0] = 0
    assert close(read_image(heat), expected)


@pytest.mark.parametrize("kind, top", [(np.uint8, 255), (np.uint16, 4095), (np.float32, 1)])
@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
def test_compressed_tiffs_that_are_stored_band_by_band(tmp_path, kind, top, photometric):
    bands = (RGB * (top / 255)).astype(kind).transpose(2, 0, 1)
    layout = {"photometric": photometric, "planarconfig": "separate", "compression": "lzw"}
    tifffile.imwrite(tmp_path / "a.tif", bands, **layout)
    assert close(read_image(tmp_path / "a.tif"), RGB)


@pytest.mark.parametrize(
    "kind, top, mark", [(np.float32, 1, -9999), (np.float32, 1, -3e38), (np.uint16, 4095, 65535)]
)
def test_marks_for_no_data_do_not_set_the_range(kind, top, mark):
    deep = (RGB * (top / 255)).astype(kind)
    deep[:3] = mark
    assert close(read_image(deep)[3:], RGB[3:])


@pytest.mark.parametrize("top", [255.0001, 290, 4100])
def test_floats_just_past_a_range_keep_their_brightness(top):
    assert close(read_image(RGB / RGB.max() * top), RGB / RGB.max() * 255)


def test_two_channels_are_read_alike_from_a_file_and_an_array(tmp_path):
    two = RGB[..., :2]
    tifffile.imwrite(tmp_path / "a.tif", two.transpose(2, 0, 1), imagej=True)
    assert np.array_equal(read_image(two), read_image(tmp_path / "a.tif"))
    with_alpha = np.array(Image.fromarray(GREY).convert("LA"))
    with_alpha[0, 0, 1] = 0
    assert close(read_image(with_alpha), GREY) and close(read_image(with_alpha / 255), GREY)


def test_what_is_no_image_is_named(tmp_path, save):
    cut = save(tmp_path / "cut.jpg", RGB)
    cut.write_bytes(cut.read_bytes()[:-200])
    (tmp_path / "text.png").write_text("hello")
    tifffile.imwrite(tmp_path / "stack.tif", np.zeros((9, 20, 20), np.uint8))
    for name in ("cut.jpg", "text.png", "absent.jpg", "stack.tif"):
        with pytest.raises(UserError, match=name):
            read_image(tmp_path / name)
    with pytest.raises(UserError, match="channels"):
        read_image(RGB.transpose(2, 0, 1))
    with pytest.raises(UserError, match="not list"):
        read_image([RGB])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_pixel_limit_is_checked_on_the_header(tmp_path, save):
    path = save(tmp_path / "a.png")

    def claim(side):
        data = path.read_bytes()
        header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
        path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])

    claim(20_000)
    assert image_shape(path) == (20_000, 20_000)
    for side in (25_000, 90_000):
        claim(side)
        with pytest.raises(UserError, match="500 megapixels"):
            read_image(path)


def test_finding_skips_all_but_photos(tmp_path, save):
    wanted = ["b.PNG", "pot.jpg", "pot_label.jpg", "set/images/a.jpg", "shop_labels/x.png"]
    others = [
        "._b.PNG", "b_mask.png", "__MACOSX/c.jpg", ".cache/c.jpg", "set/masks/a.png", "new/c.jpg",
        "old/masks/z.png", "old/overlays/z.jpg",
    ]  # fmt: skip
    for number, name in enumerate(wanted + others):
        save(tmp_path / name, np.full((9, 9), number, np.uint8))
    for name in ("Thumbs.db", "old/counts.csv"):
        (tmp_path / name).touch()
    (tmp_path / "set" / "loop").symlink_to(tmp_path)
    assert find_images([tmp_path], tmp_path / "new") == [(tmp_path / n, n) for n in wanted]


def test_pictures_that_are_passed_over_are_named(tmp_path, save, caplog):
    for name in "a.jpg", "Overlays/b.jpg", "out/overlays/a.jpg":
        save(tmp_path / name)
    for name in "a.CR2", "c.nd2", "notes.txt":
        (tmp_path / name).touch()
    assert len(find_images([tmp_path], tmp_path / "out")) == 1
    drawn, raw = caplog.messages
    assert "1 file," in drawn and "b.jpg" in drawn and "1 file," in raw and "c.nd2" in raw


def test_same_names_stay_apart(tmp_path, save):
    paths = [save(tmp_path / name) for name in ("1/x/a.jpg", "2/x/A.png", "2/x/b.jpg")]
    found = find_images([tmp_path / "1/x", tmp_path / "2/x", paths[0]])
    assert found == list(zip(paths, ["1/x/a.jpg", "2/x/A.png", "b.jpg"], strict=True))


def test_nothing_to_find_is_an_error(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(UserError, match=path.name):
            find_images([path])


def test_one_camera_keeps_its_levels_and_another_gets_its_own():
    empty = np.random.default_rng(0).normal(400, 25, (64, 64)).astype(np.uint16)
    cells, speck = empty.copy(), empty.copy()
    cells[:9, :9] = speck[:9, :9] = 2500
    speck[-3:, -3:] = 20000
    dim, bright = (np.where(cells == 2500, peak, empty) for peak in (900, 9000))
    levels = shared_levels([cells, speck, cells, np.zeros((9, 9), np.uint8)])
    for frame in cells, speck, empty:
        assert np.array_equal(
            read_image(frame, levels)[9:-3, :, 0], np.rint(empty / 4095 * 255)[9:-3]
        )
    for other in cells * 16, cells / 4095, cells + 900, dim, bright:
        assert np.array_equal(read_image(other, levels), read_image(other))
    assert shared_levels([read_image(cells)]) is None


def test_an_empty_deep_frame_stays_flat():
    noise = np.random.default_rng(0).normal(300, 4, (64, 64)).astype(np.uint16)
    assert read_image(noise).max() < 40
