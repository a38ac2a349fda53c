import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps
from tiny import photo, picture, write

from roicli import Detector, InputError
from roicli.reading.images import image_size, read_image


def pixels(source):
    return np.asarray(read_image(source).pixels)


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.tif", "x.webp"])
def test_exif_rotation_is_applied(name):
    path = (
        photo(name, 80, 40, exif=turned(), quality=100)
        if name != "x.tif"
        else photo(name, 80, 40, exif=turned())
    )
    assert image_size(path) == (40, 80) == (read_image(path).width, read_image(path).height)
    assert np.abs(pixels(path) - np.rot90(picture(80, 40), -1).astype(int)).mean() < 12


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_turns_as_pillow_does_whatever_the_other_tags(orientation):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = orientation, "Camera co"
    plain = photo("x.jpg", exif=exif).read_bytes()
    odd = plain.replace(b"\x01\x0f\x00\x02\x00\x00\x00\x0a", b"\x01\x0f\x00\x05\x00\x00\x00\x01")
    assert odd != plain  # the maker's name is now said to be a fraction
    assert np.array_equal(pixels(odd), ImageOps.exif_transpose(Image.open("x.jpg")))


def test_record_drawing_and_crops_agree_on_a_turned_photo(detect):
    record = detect(
        photo("x.jpg", 80, 40, exif=turned()), "--draw", "drawn", "--crops", "crops"
    ).record
    assert (record["width"], record["height"]) == (40, 80) == image_size(Path("drawn/x.jpg"))
    left, top, right, bottom = record["detections"][0]["box"]
    expected = pixels("x.jpg")[int(top) : int(np.ceil(bottom)), int(left) : int(np.ceil(right))]
    assert (
        np.abs(pixels(next(Path("crops").glob("x_crops/0_*"))) - expected.astype(int)).mean() < 12
    )


@pytest.mark.parametrize("name", ["x.png", "x.tif", "x.pgm"])
def test_16_bit_grey_is_the_8_bit_picture(name):
    grey = picture().convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(name)
    assert np.array_equal(pixels(name), grey.convert("RGB"))


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("RGBA", "x.png"),
        ("CMYK", "x.tif"),
        ("P", "x.png"),
        ("L", "x.png"),
        ("LA", "x.png"),
        ("1", "x.png"),
    ],
)
def test_colour_modes_match_their_rgb_form(mode, name):
    image = picture().convert(mode)
    image.save(name)
    assert np.array_equal(pixels(name), image.convert("RGB"))


def test_hidden_pixels_are_white():
    assert pixels(Image.new("RGBA", (2, 2), (9, 9, 9, 0))).min() == 255


def test_content_decides_the_format():
    assert np.array_equal(pixels(photo("x.jpg", format="PNG")), picture())


def test_heic():
    pillow_heif.from_pillow(picture()).save("x.heic", quality=95)
    assert np.abs(pixels("x.heic") - np.asarray(picture()).astype(int)).mean() < 6


def test_paths_bytes_images_and_arrays_give_one_result(tiny):
    detector, path = Detector(tiny), photo("x.png")
    array = np.asarray(picture())
    expected = detector(path).regions.logits
    for source in (str(path), path.read_bytes(), picture(), array, array / 255):
        assert np.array_equal(detector(source).regions.logits, expected)
    with pytest.raises(InputError, match="height, width, 3"):
        detector(array.transpose(2, 0, 1))


def test_a_reduced_jpeg_keeps_its_own_size():
    read = read_image(photo("x.jpg", 1600, 1200, exif=turned()), enough_side=150)
    assert (read.pixels.size, read.width, read.height) == ((150, 200), 1200, 1600)


def test_bad_files_become_records_and_the_run_goes_on(detect):
    good = photo("d/z.jpg").read_bytes()
    for name, content in {
        "a.jpg": b"",
        "b.jpg": good[: len(good) // 2],
        "c.png": b"plain text, not a picture",
    }.items():
        write(f"d/{name}", content)
    ran = detect("d", "missing.jpg")
    errors = [record.get("error", "").split(":")[0] for record in ran.records]
    assert errors == ["not an image", "damaged image", "not an image", "", "cannot be read"]
    assert ran.code == 1 and "4 failed" in ran.err


@pytest.mark.parametrize("size", [(1, 1), (4000, 8), (3, 900)])
@pytest.mark.parametrize("tile", [[], ["--tile"]])
def test_extreme_shapes_give_a_result(detect, size, tile):
    record = detect(photo("x.png", *size), *tile).record
    assert (record["width"], record["height"]) == size


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    stream = io.BytesIO()
    picture().save(stream, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + stream.getvalue()[24:29]
    data = (
        stream.getvalue()[:12]
        + header
        + struct.pack(">I", zlib.crc32(header))
        + stream.getvalue()[33:]
    )
    with pytest.raises(InputError, match="160 megapixels"):
        read_image(data)


@pytest.mark.parametrize("white", [1, 255])
def test_floats_a_little_past_white_do_not_turn_black(white):
    array = np.full((4, 4, 3), [1.01, 0.4, 0]) * white
    assert np.asarray(read_image(array).pixels)[0, 0].tolist() == [255, 102, 0]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_unreadable_exif_turns_nothing(suffix):
    assert read_image(photo(f"a.{suffix}", exif=b"Exif\0\0not a TIFF header")).hw == (90, 120)
