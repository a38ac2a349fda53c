"""Which boxes each input gets from `-p`: by frame, and from a directory."""

import io
import json
from pathlib import Path

import pytest
from test_video import film
from tiny import photo, picture, write

from roicli.errors import UsageError
from roicli.reading.sources import Sources


def lefts(source, boxes, box_format=None, stdin=None, every=1):
    """For each input, its error or where its boxes start."""
    inputs = Sources(source.split(), stdin, Path(boxes), box_format, every).inputs()
    return [one.error or one.rows.in_pixels(120, 90)[:, 0].round(6).tolist() for one in inputs]


@pytest.fixture
def clip():
    film("clip.mp4", "libx264", images=[picture(seed=seed) for seed in range(3)])


def records(*entries):
    return "\n".join(map(json.dumps, entries))


@pytest.mark.parametrize(
    ("box_format", "text"),
    [
        (None, "frame,id,bb_left,bb_top,bb_w,bb_h\n2,1,30,5,9,9\n0,1,10,5,9,9\n2,2,31,5,9,9"),
        (None, "video,Frame,x,y,w,h\nclip,0,10,5,9,9\nclip,2,30,5,9,9\nclip,2,31,5,9,9"),
        ("mot", "1,-1,11,5,9,9,0.9\n3,-1,31,5,9,9,0.9\n3,-1,32,5,9,9,0.9"),
        *(
            (
                None,
                records(
                    {"frame": 0, "boxes": [[10, 5, 50, 50]]} | name,
                    {"frame": 2, "boxes": [[30, 5, 50, 50], [31, 5, 50, 50]]} | name,
                ),
            )
            for name in ({}, {"image": "clip.mp4"})
        ),
    ],
)  # fmt: skip
def test_each_frame_gets_its_own_boxes(clip, box_format, text):
    write("b.txt", text)
    assert lefts("clip.mp4", "b.txt", box_format) == [[10], [], [30, 31]]
    assert lefts("clip.mp4", "b.txt", box_format, every=2) == [[10], [30, 31]]
    stdin = io.BytesIO(b'{"image": "clip.mp4", "frame": 2}')
    assert lefts("-", "b.txt", box_format, stdin) == [[30, 31]]


def test_boxes_without_frames_serve_every_frame(clip):
    assert lefts("clip.mp4", write("b.csv", "10,5,50,50")) == [[10]] * 3


def test_our_own_output_for_a_video_is_read_back(clip, detect):
    write("b.csv", "frame,x1,y1,x2,y2\n0,10,5,60,60\n2,30,25,90,80")
    for name in ("found.jsonl", "found.csv"):
        detect("clip.mp4", "-p", "b.csv", "--threshold", 0, "--max-detections", 1, "-o", name)
        assert list(map(len, lefts("clip.mp4", name))) == [1, 0, 1]


def test_frames_counted_from_one_are_noticed(clip):
    *_, error = lefts("clip.mp4", write("b.csv", "frame,x,y,w,h\n1,1,1,9,9\n3,1,1,9,9"))
    assert "frame 3, which is past the video's end; frames count from 0" in error


def test_pages_are_frames():
    picture().save("p.tif", save_all=True, append_images=[picture(seed=1)])
    assert lefts("p.tif", write("b.csv", "frame,x,y,w,h\n1,20,1,9,9\n0,10,1,9,9")) == [[10], [20]]


def test_frames_saved_as_images_go_by_their_numbers():
    write("b.csv", "frame,x,y,w,h\n9,10,1,9,9\n10,20,1,9,9")
    for name in ("a/f_09.png", "a/f_10.png", "a/f_11.png", "b/9.png", "cat.png"):
        photo(name)
    assert lefts("a", "b.csv") == [[10], [20], []]
    with pytest.raises(UsageError, match="frame 9 could be"):
        lefts("a b", "b.csv")
    with pytest.raises(UsageError, match="its boxes are for frames"):
        lefts("cat.png", "b.csv")


def test_mot_without_its_format_is_told_so():
    photo("a/1.jpg"), photo("a/2.jpg")
    with pytest.raises(UsageError, match="box_format='mot'"):
        lefts("a", write("det.txt", "1,-1,10,10,50,50,0.9,-1,-1,-1"))


def directory(*texts, folder="boxes"):
    for number, text in enumerate(texts):
        photo(f"photos/{number}.jpg")
        if text is not None:
            write(f"{folder}/{number}.txt", text)
    Path(folder).mkdir(exist_ok=True)
    return folder


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["0 .5 .5 .2 .2", "", None, "1 .5 .5 .2 .2"], r"box_format='yolo'.*\(2 files"),
        (["50 50 20 20", "10 10 30 30", "60 50 20 20"], "box_format='xywh'"),
        (["a caption", "another"], "no boxes found"),
        ([None, None], "nor one for any other image"),
    ],
)
def test_a_fault_of_the_whole_directory_is_one_usage_error(texts, message):
    with pytest.raises(UsageError, match=message):
        Sources(["photos"], None, Path(directory(*texts)))


def test_a_fault_of_one_file_is_only_its_images(detect):
    ran = detect("photos", "-p", directory("50 50 20 20", "10 10 60 60", None))
    assert (ran.code, ["error" in record for record in ran.records]) == (1, [True, False, True])


@pytest.mark.parametrize(
    "mark", ["y/labels/val/classes.txt", "y/labels/obj.names", "y/classes.txt", "y/data.yaml"]
)
def test_yolo_labels_in_their_project_need_no_format(mark):
    write(mark, "names: [cat]")
    folder = directory("0 .5 .5 .2 .2", "0 .1 .1 .5 .1 .3 .9", "10 10 60 60", folder="y/labels/val")
    assert lefts("photos", folder) == [[48], [12], [10]]


def test_where_a_yolo_score_stands_is_known_only_beside_its_own_class_list():
    write("classes.txt", "cat")
    folder = directory("0 .5 .5 .2 .2 .4", "0 .6 .5 .2 .2 .4")
    with pytest.raises(UsageError, match="class-score-yolo if the score comes second"):
        lefts("photos", folder)
    write("boxes/classes.txt", "cat")
    assert lefts("photos", folder) == [[48], [60]]


def test_a_repeated_key_on_standard_input_is_an_error():
    photo("a.jpg")
    line = b'{"image": "a.jpg", "boxes": [[1, 1, 9, 9]], "boxes": []}'
    (one,) = Sources(["-"], io.BytesIO(line)).inputs()
    assert "'boxes' has two entries" in one.error
