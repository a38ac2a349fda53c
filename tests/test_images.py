import importlib.util
import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms, ImageOps
from tiny import photo, picture, write

from roicli import Detector, InputError, UsageError
from roicli.reading.images import check_readable, image_size, read_image, snapshot

LOSSLESS_JP2 = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000]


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


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(
            (name, mode)
            for name in ("x.png", "x.tif", "plain.tif")
            for mode in ("L", "RGB", "RGBA")
        ),
        *(("x.jp2", mode) for mode in ("L", "RGB", "RGBA")),
        ("x.ppm", "RGB"),
    ],
)
def test_any_depth_in_a_16_bit_file_is_the_8_bit_picture(name, mode, bits):
    image = picture().convert(mode)
    values = np.rint(np.asarray(image) / 255 * (2**bits - 1)).astype(np.uint16)
    values[0, 0] = 65535  # a hot pixel
    stored = values if mode == "L" else values[:, :, [2, 1, 0, 3][: len(mode)]]
    options = {"plain.tif": [cv2.IMWRITE_TIFF_COMPRESSION, 1], "x.jp2": LOSSLESS_JP2}
    cv2.imwrite(name, stored, options.get(name, []))
    for source in (name, values):
        assert np.array_equal(pixels(source)[1:], np.asarray(image.convert("RGB"))[1:])


def test_only_a_deep_jpeg_2000_needs_pyav_and_it_must_be_whole(monkeypatch):
    cv2.imwrite("deep.jp2", np.asarray(picture()).astype(np.uint16) * 257, LOSSLESS_JP2)
    with pytest.raises(InputError, match="damaged image"):
        read_image(Path("deep.jp2").read_bytes()[:5000])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert np.array_equal(pixels(photo("plain.jp2")), picture())
    with pytest.raises(InputError, match=r"roicli\[video\]"):
        read_image("deep.jp2")


@pytest.mark.parametrize("kind", [np.float32, np.uint16])
def test_dark_pictures_and_small_things_on_black_keep_their_brightness(kind):
    dark, sparse = np.asarray(picture()) // 20, np.zeros((200, 200, 3), np.uint8)
    sparse[:3, :3] = 100, 150, 200
    for image in (dark, sparse):
        assert np.array_equal(pixels(image.astype(kind) * (257 if kind is np.uint16 else 1)), image)


@pytest.mark.parametrize("white", [1, 255])
@pytest.mark.parametrize("stray", [2, 400, 1e9, np.inf, -9999])
def test_one_stray_pixel_does_not_set_a_float_tiffs_scale(white, stray):
    grey = picture().convert("L")
    values = np.asarray(grey, np.float32) / 255 * white
    values[0, 0] = stray * white
    Image.fromarray(values).save("x.tif")
    assert np.array_equal(pixels("x.tif")[1:, :, 0], np.asarray(grey)[1:])


def test_wide_highlights_do_not_turn_floats_black():
    values = np.asarray(picture()) / 255 * 4
    assert np.array_equal(pixels(values), picture())


@pytest.mark.parametrize("change", [lambda x: (x - 0.45) / 0.22, lambda x: x * np.nan])
def test_normalised_values_and_nan_are_refused(change):
    with pytest.raises(InputError, match="scale them to 0-255"):
        read_image(change(np.asarray(picture()) / 255))


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def swapped_profile():
    """Says that the first channel is blue and the last one red."""
    return srgb_profile().replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?X", b"bX")


@pytest.mark.parametrize(
    ("name", "mode"),
    [("x.jpg", "RGB"), ("x.tif", "RGB"), ("x.webp", "RGB"), ("x.png", "RGBA"), ("x.png", "P")],
)
def test_a_colour_profile_is_applied_once(name, mode):
    def saved(**options):
        picture().convert(mode).save(name, **options)
        return read_image(name).pixels

    plain = np.asarray(saved(), int)
    shown = saved(icc_profile=swapped_profile())
    assert np.abs(np.asarray(shown) - plain[:, :, ::-1]).max() <= 1
    assert np.array_equal(pixels(shown), shown)
    for harmless in (srgb_profile(), b"not a profile"):
        assert np.array_equal(saved(icc_profile=harmless), plain)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_last_bytes_but_not_its_picture(mode, options):
    picture(400, 300).convert(mode).save("x.jpg", exif=turned(), **options)
    whole = Path("x.jpg").read_bytes()
    for missing in (1, 2, 3, 40):
        assert np.abs(pixels(whole[:-missing]) - pixels(whole).astype(int)).mean() < 1
        assert read_image(whole[:-missing], enough_side=75).pixels.size == (75, 100)
    for share in (0.3, 0.5) if "progressive" in options else (0.3, 0.5, 0.85):
        with pytest.raises(InputError, match="damaged image"):
            read_image(whole[: int(len(whole) * share)])


@pytest.mark.parametrize("colour", ["black", (128, 128, 128)])
def test_a_plain_border_is_not_taken_for_lost_picture(colour):
    ImageOps.pad(picture(), (200, 300), color=colour).save("x.jpg")
    assert np.array_equal(pixels(Path("x.jpg").read_bytes()[:-2]), pixels("x.jpg"))


def test_unreadable_images_are_counted_and_named():
    whole = photo("x.jpg").read_bytes()
    good = [Path("x.jpg"), write("nearly.jpg", whole[:-2]), photo("x.png")]
    check_readable(good)
    bad = [write(f"{index}.jpg", whole[: len(whole) // 2]) for index in range(5)]
    with pytest.raises(
        UsageError, match=r"^5 images cannot be read.* 0\.jpg: .* 2\.jpg: [^;]*; ...$"
    ):
        check_readable(good + bad)


@pytest.mark.parametrize("kind", [torch.uint8, torch.float32, torch.float16, torch.bfloat16])
def test_tensors_are_images(device, kind):
    values = torch.tensor(np.asarray(picture()), device=device)
    if kind != torch.uint8:
        values = (values / 255).to(kind).requires_grad_()
    for tensor in (values, values.permute(2, 0, 1).contiguous()):
        assert np.array_equal(pixels(tensor), picture())
    assert np.array_equal(pixels(values[None, :, :, 0])[:, :, 2], picture().getchannel(0))
    with pytest.raises(InputError, match=r"not \(2, 90, 120, 3\)"):
        read_image(torch.stack([values, values]))


def test_a_snapshot_outlives_changes_to_its_image():
    array, image, data = np.array(picture()), picture(), bytearray(photo("x.png").read_bytes())
    copies = [snapshot(source) for source in (array, torch.from_numpy(array), image, data)]
    array[:], data[:] = 0, b""
    image.paste(0, (0, 0, *image.size))
    assert all(np.array_equal(pixels(copy), picture()) for copy in copies)


@pytest.mark.slow
def test_reading_leaves_the_process_alone_and_needs_no_torch():
    pillow_heif.from_pillow(picture()).save("x.heic")
    write("x.jpg", photo("x.jpg").read_bytes()[:-2])
    program = """
import sys, warnings, numpy
from PIL import Image, ImageFile
filters = list(warnings.filters)
from roicli.reading.images import read_image
read_image("x.heic"), read_image("x.jpg")
assert warnings.filters == filters and not ImageFile.LOAD_TRUNCATED_IMAGES
assert "HEIF" not in Image.OPEN and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.filterwarnings("error")
def test_a_maps_mark_for_no_data_is_black():
    values = np.full((50, 50), 0.2, np.float32)
    values[0, 0] = np.finfo(np.float32).min
    assert pixels(values)[0, :2, 0].tolist() == [0, 51]
