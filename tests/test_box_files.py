import json
import os
import pickle
import random
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from scipy.io import savemat
from tiny import photo, voc_xml, write

from roicli.errors import InputError
from roicli.reading.boxes.files import read_box_file

BOXES = [[20, 30, 200, 190], [10.5, 5, 60, 80]]
WIDTH, HEIGHT = 400, 200


def rows_of(name, content=None, box_format=None):
    file = read_box_file(Path(name) if content is None else write(name, content), box_format)
    (rows,) = [file.single] if file.single else file.in_order or file.by_image.values()
    return rows


def boxes_of(*arguments, **more):
    return rows_of(*arguments, **more).in_pixels(WIDTH, HEIGHT).round(6).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "20,30,200,190\n10.5,5,60,80\n",
        "20 30  200 190\n\n 10.5\t5 60 80",
        "20, 30, 200, 190\r10.5, 5, 60, 80\r",
        "\ufeffx1,y1,x2,y2\r\n20,30,200,190\r\n,,,\r\n10.5,5,60,80\r\n",
        "Boxes from 3 May, run 2\n\nY_max;X_max;Y_min;X_min\n190;200;30;20\n80;60;5;10,5\n",
        "sep=;\n20;30;200;190\n10,5;5;60;80\n",
        "20\t30\t200\t190\n10,5\t5\t60\t80\n",
        "20,0 30,0 200,0 190,0\n10,5 5,0 60,0 80,0\n",
        "# x1 y1 x2 y2\n2.0e1 30 200 190\n# a note\n10.5 5 60 80\n",
        '"left","top","Width","Height"\n"20","30","180","160"\n"10.5","5","49.5","75"\n',
        "cx|cy|w|h\n110|110|180|160\n35.25|42.5|49.5|75\n",
        "x0,y0,x1,y1\n20,30,200,190\nx0,y0,x1,y1\n10.5,5,60,80\n",
        ",0,1,2,3\n0,20,30,200,190\n1,10.5,5,60,80\n",
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,400,200,dog,20,30,200,190\na.jpg,400,200,cat,10.5,5,60,80\n",
        "my photos/a.jpg,20,30,200,190,dog\nmy photos/a.jpg,10.5,5,60,80,traffic light\n",
        "20,30,200,190,0.9\n10.5,5,60,80,0.1\n",
        "bbox_left,bbox_top,bbox_width,bbox_height\n20,30,180,160\n10.5,5,49.5,75",
        "x (px),y (px),width (px),height (px)\n20,30,180,160\n10.5,5,49.5,75",
        "box_number,box_ymin,box_xmin,box_ymax,box_xmax\n1,30,20,190,200\n2,5,10.5,80,60",
        "Boxes for this photo\n20 30 200 190\n10.5 5 60 80",
        "x1;y1;x2;y2\n20.000;30.000;200.000;190.000\n10.500;5.000;60.000;80.000",
        "d/a.jpg,20,30,200,190,dog\n.\\d\\a.jpg,10.5,5,60,80,cat",
        "image,x1,y1,x2,y2\na.jpg,20,30,200,190\n./a.jpg,10.5,5,60,80",
        "img_1,20,30,200,190,3\nimg_1,10.5,5,60,80,3",
        "#1,2,30,40,0.5\n20,30,200,190,0.9\n#1,2,30,40,0.5\n10.5,5,60,80,0.1",
        "####\n20,30,200,190\n########\n10.5,5,60,80",
        'x1,y1,x2,y2,note\n20,30,200,190,"two\nlines, 2"\n10.5,5,60,80,a 24" screen',
        ",20,30,200,190\n,10.5,5,60,80",
    ],
)
def test_tables_as_people_save_them(text):
    assert boxes_of("b.csv", text) == BOXES


@pytest.mark.parametrize("seed", range(30))
def test_any_mix_of_table_habits_reads_alike(seed):
    rng = random.Random(seed)
    separator = rng.choice(",;\t |")
    point = rng.choice(".,") if separator in ";\t" else "."
    boxes = [
        [round(rng.uniform(0, 90) + 100 * (i > 1), 2) for i in range(4)]
        for _ in range(rng.randint(1, 6))
    ]
    order = rng.sample(range(4), 4)
    lines = [
        [
            rng.choice([str.upper, str.title, str])(("xmin", "ymin", "xmax", "ymax")[i])
            for i in order
        ]
    ]
    lines += [[str(box[i]).replace(".", point) for i in order] for box in boxes]
    end = rng.choice(["\n", "\r\n", "\n\n"])
    text = rng.choice(["", "\ufeff", f"Exported boxes{end}"]) + end.join(map(separator.join, lines))
    assert boxes_of("b.txt", text) == boxes


@pytest.mark.parametrize(
    "document",
    [
        BOXES,
        {"Boxes": BOXES, "scores": [0.5, 0.25]},
        {"a.jpg": BOXES},
        {"x1": [20, 10.5], "y1": [30, 5], "x2": [200, 60], "y2": [190, 80]},
        {"image": "a.jpg", "boxes": BOXES},
        {"image": "a.jpg", "boxes": BOXES, "annotations": [], "predictions": [], "ignore": False},
        {"file_name": "a.jpg", "annotations": [{"bbox": box, "bbox_mode": 0} for box in BOXES]},
        [{"annotation_id": 1, "image": "a.jpg", "box": box} for box in BOXES],
        [{"box": box} for box in BOXES],
        [{"box": dict(zip(("x1", "y1", "x2", "y2"), box, strict=True))} for box in BOXES],
        [{"X": 20, "Y": 30, "W": 180, "H": 160}, {"x": 10.5, "y": 5, "w": 49.5, "h": 75}],
        [
            {"image_id": 4, "category_id": 1, "bbox": box, "score": 1}
            for box in ([20, 30, 180, 160], [10.5, 5, 49.5, 75])
        ],
        {
            "image": "a.jpg",
            "proposals": "rpn",
            "detections": [{"label": "dog", "box": box} for box in BOXES],
        },
        {
            "images": [{"id": 7, "file_name": "a.jpg"}],
            "categories": [{"id": 3, "name": "dog"}],
            "annotations": [
                {"image_id": 7, "category_id": 3, "bbox": box}
                for box in ([20, 30, 180, 160], [10.5, 5, 49.5, 75])
            ],
        },
    ],
)
def test_json_shapes(document):
    assert boxes_of("b.json", json.dumps(document, indent=1)) == BOXES


def test_json_lines():
    assert boxes_of("b.jsonl", "\n\n".join(map(json.dumps, BOXES))) == BOXES


@pytest.mark.parametrize(
    ("box_format", "text"),
    [
        ("xywh", "20 30 180 160"),
        ("cxcywh", "110 110 180 160"),
        ("yxyx", "30 20 190 200"),
        ("matlab", "31,21,190,200"),
        ("voc", "21 31 200 190"),
        ("inclusive", "20 30 199 189"),
        ("edgeboxes", "21 31 180 160 0.3"),
        ("rois", "0 20 30 200 190"),
        ("yolo", "3 0.275 0.55 0.45 0.8"),
        ("yolo", "0.275 0.55 0.45 0.8"),
        ("yolo", "3 0.05 0.15 0.5 0.2 0.3 0.95"),
        ("yolo", "3 0.05 0.15 0.5 0.15 0.5 0.95 0.05 0.95 0.99"),
        ("xyxy-norm", "XMin,XMax,YMin,YMax\n0.05,0.5,0.15,0.95"),
        ("cxcywh", "x,y,w,h\n110,110,180,160"),
        ("yolo", "class,x,y,w,h\n0,0.275,0.55,0.45,0.8"),
        ("xyxy", '[{"category_id": 1, "bbox": [20, 30, 200, 190]}]'),
        ("xywh-norm", "0.05 0.15 0.45 0.8"),
        ("class-score-xyxy", "3 0.9 20 30 200 190"),
        ("class-score-yolo", "3 0.9 0.275 0.55 0.45 0.8"),
        ("class-score-yolo", "cat 0.9 0.275 0.55 0.45 0.8"),
        ("xywh", "cat 0.9 20 30 180 160"),
        ("mot", "1,-1,21,31,180,160,0.9,-1,-1,-1"),
        (None, '{"bbox_mode": 1, "boxes": [[20, 30, 180, 160]]}'),
        (None, '{"format": "xywh", "boxes": [[20, 30, 180, 160]]}'),
        (None, '[{"category_id": 1, "bbox_mode": 0, "bbox": [20, 30, 200, 190]}]'),
        (None, "x1,y1,x2,y2,width,height,rotation\n20,30,200,190,180,160,0"),
        ("yxyx-norm", "0.15 0.05 0.95 0.5"),
    ],
)
def test_box_formats(box_format, text):
    assert boxes_of("b.txt", text, box_format) == BOXES[:1]


@pytest.mark.parametrize(
    ("box_format", "text", "message"),
    [
        ("xywh", "x1,y1,x2,y2\n1,2,30,40", "not `box_format='xywh'`"),
        ("xywh", "0.1 0.1 0.5 0.5", "not pixels"),
        ("yolo", "0 110 110 180 160", "not in shares"),
        ("yolo", "0 0.95 0.3 0.4 0.2 0.2", "box_format='class-score-yolo'"),
        ("class-score-yolo", "0 0.3 0.4 0.2 0.2 0.95", "box_format='yolo'"),
        ("class-score-yolo", "0 0.3 0.4 0.2 0.2", "has 6"),
        ("class-score-xyxy", "20 30 200 190 0.9 3", "score seems to follow"),
        ("yolo", "0 .5 .5 .2 .2 .45 .45 2 .55 .55 2", "kpt_shape"),
        ("mot", "20,30,200,190,0.9", "line 1 is not frame,id"),
    ],
)
def test_a_format_that_the_file_contradicts_is_refused(box_format, text, message):
    with pytest.raises(InputError, match=message):
        boxes_of("b.csv", text, box_format)


@pytest.mark.parametrize("separator", [",", " ", "\t"])
def test_rows_may_start_as_comments_do(separator):
    rows = ["# made by run 2", "id x1 y1 x2 y2", "#1 1 2 30 40", "#ff0000 1 2 30 40", "#a note"]
    text = "\n".join([*rows, "#### The rest ####", "3 1 2 30 40"])
    found = rows_of("b.csv", text.replace(" ", separator))
    assert [extra["id"] for extra in found.extras] == ["#1", "#ff0000", 3]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_excels_encodings(encoding, caplog):
    rng = random.Random(encoding)
    letters = "abcdefé" + ("üß€½“" if encoding == "cp1252" else "жΩ")
    for number in range(50):
        label = "éa" + "".join(rng.choices(letters, k=rng.randint(0, 12)))
        text = f"x1\ty1\tx2\ty2\tlabel\r\n1\t2\t30\t40\t{label}\r\n"
        assert rows_of(f"{number}.txt", text.encode(encoding)).extras == [{"label": label}]
    assert ["Windows-1252" in line for line in caplog.messages] == [True] * (encoding == "cp1252")


@pytest.mark.parametrize(
    "text",
    ["photo_url,frame,x1,y1,x2,y2\na.jpg,1,1,2,30,40\nb.jpg,2,,,,", "b.jpg\na.jpg,1,2,30,40"],
)
def test_a_table_lists_each_image_apart(text):
    entries = read_box_file(write("b.csv", text)).by_image
    assert {name: len(rows.in_pixels(99, 99)) for name, rows in entries.items()} == {
        "a.jpg": 1,
        "b.jpg": 0,
    }


def test_array_files():
    np.save("a.npy", np.float32(BOXES))
    np.savez("b.npz", boxes=BOXES, scores=np.float32([0.9, 0.1]))
    savemat("c.mat", {"boxes": np.array(BOXES)})
    cells = np.empty((1, 1), object)
    cells[0, 0] = np.array(BOXES)[:, [1, 0, 3, 2]] + [1, 1, 0, 0]
    savemat("d.mat", {"boxes": cells, "images": np.array(["000004"], object)})
    np.savez("e.npz", bbox=BOXES, score=np.float32([0.9, 0.1]), error=[0.5, 0.5])
    np.savez("f.npz", **dict(zip(("x1", "y1", "x2", "y2"), np.transpose(BOXES), strict=True)))
    for name in ("a.npy", "b.npz", "c.mat", "d.mat", "e.npz", "f.npz"):
        assert boxes_of(name) == BOXES
    assert rows_of("b.npz").extras == rows_of("e.npz").extras == [{"score": 0.9}, {"score": 0.1}]
    assert list(read_box_file(Path("d.mat")).by_image) == ["000004"]


def test_voc_is_one_based_and_inclusive():
    rows = rows_of(
        "a.xml", voc_xml([("dog", 21, 31, 200, 190, True), ("cat", 0, 1, 5, 5)], WIDTH, HEIGHT)
    )
    assert rows.in_pixels(WIDTH, HEIGHT).tolist() == [BOXES[0], [0, 0, 5, 5]]
    assert rows.extras == [{"label": "dog", "difficult": True}, {"label": "cat"}]
    with pytest.raises(InputError, match="EXIF"):
        rows.in_pixels(HEIGHT, WIDTH)


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_detectron2_and_mmdetection_pickles(protocol):
    boxes, scores = np.float32(BOXES), np.float32([0.5, 0.25])
    for document in (
        {"ids": [np.int64(4)], "boxes": [boxes], "objectness_logits": [scores], "bbox_mode": 0},
        {"ids": [4], "boxes": [boxes], "scores": scores[None]},
        [{"box": box, "score": score} for box, score in zip(boxes, scores, strict=True)],
        [np.asfortranarray(np.column_stack([boxes, scores]))],
        {"a.jpg": {"bboxes": boxes.astype(">f4"), "scores": scores}},
    ):
        assert boxes_of("b.pkl", pickle.dumps(document, protocol)) == BOXES
        assert rows_of("b.pkl").extras == [{"score": 0.5}, {"score": 0.25}]


class MakesADirectory:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_file_runs_code():
    write("b.pkl", pickle.dumps({"boxes": MakesADirectory()}))
    np.save("b.npy", np.array([MakesADirectory()]))
    for name in ("b.pkl", "b.npy"):
        with pytest.raises(InputError, match="plain"):
            rows_of(name)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 20 30 200 190\n0 10 5 60 80", "box_format='rois'"),
        ("2 0.5 0.5 0.2 0.2", "box_format='yolo'"),
        ("0.1 0.1 0.5 0.5", "0-1.*xyxy-norm"),
        ("x1,y1,x2,y2\n0.1,0.1,0.5,0.5", "0-1"),
        ("10 10 50 50\n100 100 30 40", r"row 1 \(line 2\) is inverted.*xywh"),
        ("10 10 190 390", "swapped.*matlab"),
        ("10 10 50 50\n10 nan 50 50", r"b.txt: row 1 \(line 2\) is not finite"),
        ("x1,y1,x2,y2\n10,10,inf,50", "row 0"),
        ("x1,y1,x2,y2\n10,10,,50", r"row 0 \(line 2\)"),
        ("10,10,5O,50\n10,10,50,50", "line 1"),
        ("10,10,50,50\n10,10,50", "line 2"),
        ("x1,y1,x2,y2\n10,5,10,5,50,5,50,5", "line 2 has 8 fields"),
        ("a,b,c,d\n10,10,50,50", "do not name a box"),
        ("Links,Oben,Breite in Pixeln,Höhe in Pixeln\n10,10,50,50", "do not name a box"),
        ("region_x region_y region_w region_h\n10 10 50 50", "do not name a box"),
        ("# region_x region_y region_w region_h\n10 10 50 50", "do not name a box"),
        ('x,y,w,h\n"1,100",20,40,40', "thousands"),
        ("x;y;w;h\n1.100;20;40;40", "thousands"),
        ("x1,y1,x2,y2,x3,y3,x4,y4\n1,1,9,1,9,9,1,9", "polygon"),
        ('{"image": "a.jpg", "boxes": "[[1, 2, 50, 60]]"}', "rows of 4 numbers"),
        ("x,y,w,h\n#DIV/0!,20,40,40\n10,10,50,50", "line 2"),
        ("10,10,50,50\n#N/A,20,40,40", "line 2"),
        ("dog 10 10 50 50", "image or a label"),
        ("0.9 10 20 50 60", "score seems to come before"),
        ("10\t10\t1,250\t50", "thousands"),
        ("a.jpg,about 10,20,110,220,dog\nb.jpg,1,2,30,40,cat", "line 1"),
        ("id,x1,y1,x2,y2\n1,1,2,30,40\nTotal,1,2,30,40", "total"),
        ("a.jpg,0.1,0.1,0.5,0.5,cat", "0-1"),
        ("10,,,\n10,10,50,50", "line 1"),
        ("10,20,NA,NA\n10,10,50,50", "line 1"),
        ("0,1,2,3\n10,10,50,50", "columns' numbers"),
        ("0.9 10 20 50 60\n1.0 10 20 50 60", "score seems"),
        ("some words", "no boxes"),
        ("cat 0.5 0.5 0.2 0.2 0.9", "could be the score"),
        ("image,x,y,w,h\na.jpg,1,2,30,40\n```", "line 3 is neither a box nor an image"),
        ('{"predictions": [{"x": 9, "y": 9, "w": 5, "h": 5}]}', "a corner or the centre"),
        ('x1,y1,x2,y2,label\n1,2,30,40,"24 inch\n1,2,30,40,cat', "line 2 opens a quote"),
        ('1,2,30,40,"24 inch\n1,2,30,40,32 inch"\n1,2,30,40,cat', "line 1 opens a quote"),
        pytest.param('1,2,30,40,"a\n' + "1,2,30,40,cat\n" * 10_000, "line 1 opens", id="long"),
        ("x1,y1,x2,y2\n####,20,40,40\n10,10,50,50", "line 2"),
        ("####,####,####,####\n10,10,50,50", "line 1"),
        ('image,label,x1,y1,x2,y2\nb.jpg,"24 inch,1,2,30,40', "line 2 opens a quote"),
        ("id,x1,y1,x2,y2\n#1,10,20,,\n2,10,10,50,50", "line 2"),
        ("#1,10,10,50,50\n#2,10,10,50,50", "Add a header"),
        ("label,x1,y1,x2,y2,label\na,1,2,30,40,b", "two columns are called label"),
        ('{"a.jpg": [[1, 1, 5, 5]], "a.jpg": []}', "'a.jpg' has two entries"),
        ('{"image": "a.jpg", "boxes": []}\n{"image": "a.jpg", "boxes": []}', "listed twice"),
        ("x,y,w,h,rotation\n1,2,30,40,0\n1,2,30,40,15", r"row 1 \(line 3\) is rotated"),
        ('{"boxes": [[1, 1, 5, 5]], "angles": [0.3]}', "rotated"),
        ("frame,x,y,w,h\n0,1,2,30,40\n1,1,2,30,40", "2 frames"),
        ("frame,x,y,w,h\n0,1,2,30,40\n,1,2,30,40", r"row 1 \(line 3\) has the frame None"),
        ("x1,y1,x2,y2,width,height\n1,2,30,40,800,400", "for a 800x400 image"),
        ("x,y,w,h,image_width,image_height\n1,2,30,40,200,100", "for a 200x100 image"),
        ("x,y,width,height,original_width\n25,20,50,60,400", "percent"),
        ("1,-1,21,31,180,160,0.9,-1,-1,-1", "box_format='mot'"),
        ("3 0.9 20 30 200 190", "box_format='class-score-xyxy'"),
        ("a.jpg 0.9 20 30 200 190", "score seems to come before"),
        ("cat 90 20 30 200 190", "image or a label"),
        ("10,10,50,50".encode("utf-32"), "UTF-8"),
        ("[[10, 10, 50, 50], [1, 2]]", "row 1"),
        ("[[10, 10, 50, 50]", "not valid JSON"),
        ('{"boxes": [[1, 1, 5, 5]], "scores": [NaN]}', "score that is not finite"),
        ('{"boxes": [[1, 1, 5, 5]], "ids": [1, 2]}', "not as many"),
    ],
)
def test_doubt_is_a_message_and_never_a_guess(text, message):
    with pytest.raises(InputError, match=message):
        boxes_of("b.txt", text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("b.csv", ""),
        ("b.csv", "#1,2,30,40"),
        ("b.csv", "x1,y1,x2,y2\n"),
        ("b.json", "[]"),
        ("b.json", '{"boxes": []}'),
    ],
)
def test_empty_lists_are_ordinary(name, text):
    assert boxes_of(name, text) == []


def test_ids_labels_and_scores_come_through():
    rows = rows_of("b.csv", "ID;Class;Conf;x1;y1;x2;y2\n007;dog;0,5;1;2;30;40\n8;3;;1;2;30;40")
    assert rows.extras == [{"id": "007", "label": "dog", "score": 0.5}, {"id": 8, "label": 3}]


@pytest.mark.parametrize("name", ["b.npy", "b.npz", "b.mat", "b.pkl", "b.xml", "b.json", "b.xlsx"])
def test_cut_files_give_a_message(name):
    openpyxl.Workbook().save("b.xlsx")
    (
        np.save("b.npy", BOXES),
        np.savez_compressed("b.npz", boxes=BOXES),
        savemat("b.mat", {"boxes": BOXES}),
    )
    (
        write("b.pkl", pickle.dumps([np.array(BOXES)])),
        write("b.xml", voc_xml([("a", 1, 1, 9, 9)])),
        write("b.json", json.dumps(BOXES)),
    )
    whole = Path(name).read_bytes()
    for length in range(1, len(whole) - 1, 7):
        with pytest.raises(InputError, match=name):
            boxes_of(name, whole[:length])


@pytest.mark.parametrize(
    "content",
    ['{"boxes": [[0.5, 24, 60, 80]], "scores": [0.9], "labels": [3]}', "a.jpg,0.5,24,60,80,bird"],
)
def test_a_box_at_the_left_edge_is_not_taken_for_a_score(detect, content):
    name = "b.json" if content.startswith("{") else "b.csv"
    (region,) = detect(photo("a.jpg"), "-p", write(name, content), "--raw").record["regions"]
    assert region["proposal"] == [0.5, 24, 60, 80]
