"""Labels: their letters and their places."""

import itertools
import unicodedata

import numpy as np
import pytest
from PIL import Image

from roicli.results.drawing import Labels


def label_pixels(text):
    canvas = Image.new("RGB", (60, 60))
    Labels(canvas, 20).draw(text, (0, 30, 60, 60), (255, 255, 255))
    return canvas.tobytes()


def test_accented_latin_greek_and_cyrillic_letters_each_have_their_own_shape():
    letters = "éèñßøłőşğřțệưΩλάςжЯёїґђ"
    missing = label_pixels("\u732b")
    assert len({*map(label_pixels, letters), missing}) == len(letters) + 1
    assert label_pixels(unicodedata.normalize("NFD", "é")) == label_pixels("é")


@pytest.mark.parametrize("seed", range(5))
def test_labels_stay_in_the_picture_and_clear_of_each_other(seed):
    corners = np.random.default_rng(seed).uniform(0, (300, 200), (60, 2, 2))
    canvas, covered = Image.new("RGB", (300, 200)), np.zeros((200, 300), int)
    labels = Labels(canvas, 12)
    places = [labels.draw("cat 0.90", np.sort(box, 0).ravel(), (9, 9, 9)) for box in corners]
    for left, top, right, bottom in filter(None, places):
        assert 0 <= left < right <= 300 and 0 <= top < bottom <= 200
        covered[top:bottom, left:right] += 1
    assert covered.max() == 1 and all(places[:10])
    assert not np.asarray(canvas)[covered == 0].any()


@pytest.mark.parametrize("box", [(100, 80, 110, 90), (0, 0, 300, 200)])
def test_several_labels_for_one_box_all_show(box):
    labels = Labels(Image.new("RGB", (300, 200)), 12)
    places = [labels.draw("cat 0.90", box, (9, 9, 9)) for _ in range(5)]
    assert all(a and b and a != b for a, b in itertools.combinations(places, 2))
    assert (places[0][0], places[0][1]) == (box[0], max(box[1] - 16, 0))  # above it, if it can be
