"""Videos as players show them, whole, cut short and damaged."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from tiny import photo, picture, write

from roicli import InputError
from roicli.reading.frames import read_frames
from roicli.writing.video import VideoWriter

COUNT = 20
B_FRAMES = {"bf": "2", "g": "8"}
SETTINGS = {
    "libx264": B_FRAMES | {"x264-params": "b-adapt=0:scenecut=0"},
    "mpeg4": B_FRAMES,
    "mpeg2video": B_FRAMES,
}
KINDS = [
    ("v.mp4", "libx264", {"movflags": "faststart"}),
    ("v.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
    ("v.avi", "mjpeg", {}),
    ("v.avi", "mpeg4", {}),
    ("v.avi", "libx264", {}),
    ("v.mkv", "libx264", {}),
    ("v.mkv", "libx264", {"live": "1"}),
    ("v.webm", "libvpx", {}),
    ("v.mpg", "mpeg2video", {}),
    ("ts.mpg", "libx264", {}),
    ("v.wmv", "wmv2", {}),
]


def numbered(number):
    """Noise, so that every frame takes bytes, beside a grey that tells its number."""
    image = picture(96, 64, seed=number)
    image.paste((20 + 10 * number,) * 3, (0, 0, 32, 32))
    return image


def number_of(frame):
    return round((np.asarray(frame.image)[8:24, 8:24].mean() - 20) / 10)


def film(name, codec, options=None, images=None, spoil=None, aspect=None, sound_seconds=0):
    images = images or [numbered(number) for number in range(COUNT)]
    with av.open(name, "w", "mpegts" if name == "ts.mpg" else None, options or {}) as container:
        container.metadata["title"] = "caf?"
        stream = container.add_stream(codec, 25, dict(SETTINGS.get(codec, {})))
        encoder = stream.codec_context
        encoder.width, encoder.height = images[0].size
        encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        encoder.bit_rate = 2_000_000
        if aspect:
            encoder.sample_aspect_ratio = aspect
        if sound_seconds:
            sound = container.add_stream("mp2", 32000, layout="mono")
            silence = np.zeros((1, 32000 * sound_seconds), np.int16)
            samples = av.AudioFrame.from_ndarray(silence, "s16", "mono")
            samples.sample_rate, samples.pts = 32000, 0
            container.mux(sound.encode(samples) + sound.encode())
        frames = [*map(av.VideoFrame.from_image, images), None]
        for packet in (packet for frame in frames for packet in stream.encode(frame)):
            if packet.pts == spoil:
                start_code = bytes(packet)[:4] if codec == "libx264" else b""  # for the muxer
                packet.update(start_code.ljust(packet.size, b"\0"))
            container.mux(packet)
    return Path(name)


def read_to_the_error(path):
    frames = []
    with pytest.raises(InputError) as caught:
        frames.extend(read_frames(path))
    return frames, str(caught.value)


@pytest.mark.parametrize(("name", "codec", "options"), KINDS)
def test_a_whole_video_gives_each_frame_at_its_time(name, codec, options):
    frames = list(read_frames(film(name, codec, options)))
    assert [(frame.number, number_of(frame)) for frame in frames] == [(n, n) for n in range(COUNT)]
    assert [frame.time for frame in frames] == pytest.approx(np.arange(COUNT) / 25)


@pytest.mark.parametrize(("name", "codec", "options"), KINDS)
def test_a_video_cut_short_is_an_error_after_its_frames(name, codec, options):
    whole = film(name, codec, options).read_bytes()
    for share in (0.55, 0.7, 0.9):
        frames, message = read_to_the_error(write(name, whole[: int(len(whole) * share)]))
        assert "damaged video" in message
    assert "cut short after frame" in message and len(frames) > COUNT / 2


@pytest.mark.parametrize("name", ["v.avi", "v.mkv", "v.mov"])
def test_longer_sound_and_a_trailer_are_not_a_cut(name):
    path = film(name, "mpeg4", sound_seconds=3)
    write(name, path.read_bytes() + b"a camera's own notes, after the end")
    assert [number_of(frame) for frame in read_frames(path)] == list(range(COUNT))


@pytest.mark.parametrize(
    ("name", "codec", "spoil"),
    [("v.avi", "mjpeg", spoil) for spoil in (0, 5, 19)]
    + [("v.mkv", "mpeg4", 4), ("v.avi", "mpeg4", 4), ("v.mp4", "libx264", 5)],
)
def test_one_bad_packet_costs_one_frame(name, codec, spoil):
    frames = list(read_frames(film(name, codec, spoil=spoil)))
    assert [frame.number for frame in frames if frame.error] == [spoil]
    assert [number_of(f) for f in frames if f.image] == [n for n in range(COUNT) if n != spoil]
    assert [frame.time for frame in frames] == pytest.approx(np.arange(COUNT) / 25)


def test_frames_keep_their_numbers_after_a_lost_key_frame():
    frames = list(read_frames(film("v.mkv", "libx264", spoil=8)))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(COUNT) / 25)
    assert frames[8].error and [number_of(frame) for frame in frames[16:]] == [16, 17, 18, 19]


def test_a_bad_frame_is_an_error_record_with_its_number(detect):
    ran = detect(film("v.avi", "mjpeg", spoil=5), "--every", 5, "--draw", "o")
    assert [(r["frame"], "error" in r) for r in ran.records] == [
        (0, False), (5, True), (10, False), (15, False),
    ]  # fmt: skip
    assert ran.code == 1 and len(list(read_frames(Path("o/v.roicli.mp4")))) == 3


@pytest.mark.parametrize(
    ("a", "b", "c", "d", "shown"),
    [  # the file's matrix takes (x, y) to (ax + cy, bx + dy)
        (-1, 0, 0, 1, np.fliplr),
        (1, 0, 0, -1, np.flipud),
        (-1, 0, 0, -1, lambda pixels: pixels[::-1, ::-1]),
        (0, 1, -1, 0, lambda pixels: np.rot90(pixels, -1)),
        (0, -1, 1, 0, np.rot90),
        (0, 1, 1, 0, lambda pixels: pixels.swapaxes(0, 1)),
        (0, -1, -1, 0, lambda pixels: pixels.swapaxes(0, 1)[::-1, ::-1]),
    ],
)
def test_frames_are_turned_and_mirrored_as_the_file_says(a, b, c, d, shown):
    def matrix(a, b, c, d):
        return struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)

    path = film("v.mp4", "mpeg4", images=[picture()] * 2)
    stored = [np.asarray(frame.image) for frame in read_frames(path)]
    before, _, after = path.read_bytes().rpartition(matrix(1, 0, 0, 1))
    frames = read_frames(write("v.mp4", before + matrix(a, b, c, d) + after))
    for frame, pixels in zip(frames, stored, strict=True):
        assert np.array_equal(frame.image, shown(pixels))


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.avi"])
def test_anamorphic_frames_are_stretched(name):
    squeezed = picture(160, 90).resize((120, 90))
    (frame,) = read_frames(film(name, "libx264", images=[squeezed], aspect=Fraction(4, 3)))
    assert np.abs(np.asarray(frame.image, int) - picture(160, 90)).mean() < 12


def test_odd_metadata_is_no_fault_and_an_unknown_codec_is_an_error():
    whole = film("v.avi", "mjpeg").read_bytes()
    assert b"caf?" in whole
    assert len(list(read_frames(write("v.avi", whole.replace(b"caf?", b"caf\xe9"))))) == COUNT
    assert "codec" in read_to_the_error(write("v.avi", whole.replace(b"MJPG", b"QQQQ")))[1]


def test_a_drawn_video_is_tagged_with_the_colours_it_has():
    writer = VideoWriter(Path("v.mp4"), (63, 47))
    writer.add(Image.new("RGB", (63, 47), (255, 0, 0)), 0)
    writer.close()
    with av.open("v.mp4") as container:
        codec = container.streams.video[0].codec_context
        tags = codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range
        luma = next(container.decode(video=0)).to_ndarray()[0, 0]
    assert tags == (1, 1, 1, 1) and luma == pytest.approx(16 + 219 * 0.2126, abs=2)  # BT.709's red
    (frame,) = read_frames(Path("v.mp4"))
    assert frame.image.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=4)


def test_a_directory_run_counts_the_videos_it_leaves_out(detect):
    for name in ("d/a.mp4", "d/sub/b.MOV", "d/a.roicli.mp4"):
        write(name, "not opened")
    assert "left out 2 videos" in detect("d").err
    photo("d/x.jpg")
    ran = detect("d")
    assert "left out 2 videos" in ran.err and (ran.code, ran.record["image"]) == (0, "d/x.jpg")
    assert "left out 1 video," in detect("d", "d/a.mp4").err
