"""`--prompt`: SigLIP against transformers', names, the built-in words, and the commands."""

import json
import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny_siglip
import torch
from tiny import photo, picture, shapes_dataset, write
from torch.nn import functional

import roicli
from roicli.model.pooling import RoIPooling
from roicli.model.storage import read_header
from roicli.prompting import named, shipped
from roicli.prompting.names import read_names
from roicli.prompting.prompt import Prompt, Words
from roicli.prompting.published import Published
from roicli.prompting.regions import RegionEncoder, corrected
from roicli.prompting.texts import Texts
from roicli.prompting.vocabulary import relate, things
from roicli.training.naming import fit_correction

CPU = torch.device("cpu")
NAMES = ["Zebra", "fire  hydrant", "DOG"]
BOXES = [[10, 20, 60, 80], [0, 0, 120, 90], [200, 200, 210, 210], [70.5, 5, 74, 8]]


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    return tiny_siglip.save_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def warm_cache(siglip, tmp_path_factory):
    """The built-in words' vectors, which are shipped only for the real SigLIP."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROICLI_CACHE", str(tmp_path_factory.mktemp("names")))
        Prompt.of(NAMES, siglip, CPU)
        return os.environ["ROICLI_CACHE"]


@pytest.fixture
def options(siglip, dinov2, warm_cache, monkeypatch):
    monkeypatch.setenv("ROICLI_CACHE", warm_cache)
    return dinov2 | {"siglip": siglip, "precision": "fp32"}


@pytest.fixture
def run(cli, options):
    flags = [part for name, value in options.items() for part in (f"--{name}", value)]
    photo("a.png")
    write("a.proposals.json", json.dumps([{"box": box, "label": "zebra"} for box in BOXES]))
    return lambda command, *more: cli(command, *flags, *more)


@pytest.mark.slow
def test_both_towers_and_the_head_give_what_transformers_gives(siglip, monkeypatch):
    theirs, published = tiny_siglip.in_transformers(siglip), Published(siglip)
    monkeypatch.setattr("roicli.prompting.texts.fastest_training_float", lambda _: "fp32")
    texts, image = Texts(published, CPU), picture(112, 112)
    pixels = torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
    with torch.no_grad():
        expected = theirs(torch.tensor([texts.ids(name) for name in NAMES]), pixels)
        tokens = expected.vision_model_output.last_hidden_state.view(1, 7, 7, -1)
        boxes = torch.tensor([[0, 0, 7, 7], [0.3, 2, 4.1, 6.5], [0, 5, 7, 5.2]])
        rois = functional.pad(boxes, (1, 0))
        pooled = RoIPooling("align", 1)(tokens.permute(0, 3, 1, 2), rois).flatten(2).mT
        of_boxes = functional.normalize(theirs.vision_model.head(pooled))
    torch.testing.assert_close(texts.vectors(NAMES, {}), expected.text_embeds, atol=3e-4, rtol=0)
    encoder = RegionEncoder(published, "fp32", CPU)
    torch.testing.assert_close(encoder.head(encoder.read(image, 49), boxes), of_boxes)

    quick = RegionEncoder(published, "bf16", CPU)
    exact, rough = (own(own.read(image), boxes / 7) for own in (encoder, quick))
    assert functional.cosine_similarity(exact, rough).min() > 0.99


def test_names_come_from_text_lists_and_files():
    write("names.txt", "\ufeffZebra\r\n\r\n  crane, the bird \r\n".encode("utf-16-le"))
    Path("zebra").mkdir()
    assert read_names("names.txt") == read_names(Path("names.txt")) == ("Zebra", "crane, the bird")
    assert read_names(write("one-line", "zebra, cat\n")) == ("zebra", "cat")
    assert read_names(" zebra , Fire Hydrant") == ("zebra", "Fire Hydrant")
    assert read_names("zebra") == read_names(np.array(["zebra"])) == ("zebra",)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("cat,,dog", "name 2 is empty"),
        ("", "name 1 is empty"),
        ([], "has 0 names"),
        (["cat", 3], "not text"),
        ("Hot Dog,cat,hot_dog", "name 3, 'hot_dog', repeats name 1"),
        ("c++,c#", "repeats"),
        ("cat,猫", "cannot spell '猫'"),
        ("?!", "cannot spell"),
        ("a\udcff", "cannot spell"),
        ("word " * 70, "too long"),
        ("data.yaml", "plain text file"),
        ("absent.txt", "absent.txt: No such file"),
        ([f"n{number}" for number in range(10_001)], "from 1 to 10,000"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_name_is_refused(siglip, prompt, message):
    with pytest.raises(roicli.UsageError, match=message):
        Prompt.of(prompt, siglip, CPU)


def test_a_second_run_reads_no_text_tower_unless_its_cache_is_damaged(siglip, monkeypatch):
    first = Texts(Published(siglip), CPU).vectors(["Jalapeño", "okapi"], {})
    with monkeypatch.context() as patch:
        patch.delattr(Published, "text_layers")
        assert torch.equal(Texts(Published(siglip), CPU).vectors(["jalapeno", "OKAPI"], {}), first)
    for path in Path(".maps").iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(Texts(Published(siglip), CPU).vectors(["jalapeno", "okapi"], {}), first)
    other = Published(tiny_siglip.save_siglip(Path("other"), seed=1))
    assert not torch.equal(Texts(other, CPU).vectors(["jalapeno", "okapi"], {}), first)


def test_a_folder_that_is_not_siglip_is_named(siglip, dinov2):
    shutil.copytree(siglip, "copy")
    write("copy/spiece.model", b"")
    with pytest.raises(roicli.UsageError, match=r"spiece\.model is not"):
        Prompt.of("cat", "copy", CPU)
    shutil.copy(dinov2["backbone"], "copy/model.safetensors")
    with pytest.raises(roicli.UsageError, match="expected google/siglip"):
        Prompt.of("cat", "copy", CPU)
    with pytest.raises(roicli.UsageError, match="is missing"):
        Prompt.of("cat", "absent", CPU)


def related(*names, like=()):
    """With the real words' vectors. A name in `like` has the vector of that word."""
    own = shipped.Shipped.of(read_header(shipped.FILE, "naming")["siglip"]).vectors
    assert list(own) == list(things())
    vectors = torch.stack([own[dict(like).get(name, "blur")] for name in names]).float()
    return relate(names, vectors, torch.stack(list(own.values())).float())


def test_a_name_owns_its_synonyms_and_kinds_unless_a_narrower_one_does():
    found = related("Vehicles", "a car", "human")
    vehicle, car, human = map(set, found.owns)
    assert {"bus", "airliner"} <= vehicle and {"automobile", "taxi"} <= car - vehicle
    assert {"person", "surfer", "old woman"} <= human
    assert not (vehicle | car | human) & set(found.rivals)
    assert {"surfboard", "road", "zebra"} <= set(found.rivals)


def test_what_may_be_true_of_a_name_does_not_compete_with_it():
    rivals = set(related("woman").rivals)
    assert "man" in rivals and not {"person", "surfer", "bride"} & rivals
    assert related("woman").splits == [things()["person"]]
    assert "skier" in related("surfer").rivals and not related("woman", "person").splits


def test_an_unlisted_name_is_matched_by_its_vector_if_it_alone_is():
    assert "couch" in related("settee", like={"settee": "sofa"}).owns[0]
    breeds = related("golden", "labrador", like={"golden": "retriever", "labrador": "retriever"})
    assert breeds.owns == [[], []] and "retriever" not in breeds.rivals and "cat" in breeds.rivals


def words_of(classes, weights, groups=None, vague=None, discounts=(1.0, 1.0)):
    groups = groups or [0] * len(classes)
    columns = classes, groups, [row == vague for row in range(len(classes))], discounts
    return Words(torch.eye(len(classes)), torch.tensor(weights).log(), *map(torch.tensor, columns))


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, [3, 3, 4]),
        ({"discounts": (1.0, 0.125)}, [3, 6, 1]),
        ({"groups": [1, 1, 0, 0, 1], "vague": 4}, [2, 4, 4]),
    ],
)
def test_a_class_gets_the_sum_of_its_words_shares(more, expected):
    words = words_of([0, 1, 1, 2, 0], [1, 1, 2, 4, 2], **more)
    torch.testing.assert_close(
        words.logits(torch.zeros(1, 5))[0].exp(), torch.tensor(expected) / 10
    )
    assert words.logits(torch.eye(5) * 5).isfinite().all()


def test_the_fitted_correction_undoes_a_bias():
    words, labels = words_of([0, 1, 2], [1, 1, 1]), torch.tensor([1, 2] * 20)
    vectors = words.vectors[labels] * 0.01 + torch.tensor([0, 0.012, 0])
    assert (words.logits(vectors).argmax(1) == 1).all()
    better = corrected(vectors, fit_correction(vectors, labels, words))
    assert torch.equal(words.logits(better).argmax(1), labels)


def test_score_gives_the_names_as_they_were_typed(run, monkeypatch):
    monkeypatch.setattr("roicli.detector.BatchingBackbone.__call__", pytest.fail)
    ran = run("score", "a.png", "--prompt", "Zebra,fire  hydrant", "--prompt", "DOG")
    rows = ran.record["detections"]
    assert [row["box"] for row in rows] == BOXES and "--prompt" not in ran.err
    for row in (rows[0], rows[1], rows[3]):
        assert set(row["top"]) == set(NAMES) and row["label"] == next(iter(row["top"]))
        assert row["source_label_score"] == row["top"]["Zebra"] and sum(row["top"].values()) < 1


@pytest.mark.parametrize("more", [{}, {"refine": True}, {"tile": True, "size": 56}])
def test_a_boxs_scores_depend_on_no_other_box_and_survive_pickling(options, more, device):
    detector = roicli.Detector(prompt=NAMES, device=device, **options | more)
    together = detector.score(picture(), BOXES).regions
    alone = pickle.loads(pickle.dumps(detector)).score(picture(), BOXES[3:]).regions
    np.testing.assert_allclose(alone.logits[0], together.logits[3], atol=1e-3)
    np.testing.assert_allclose(together.scores.sum(1), [1, 1, 0, 1], atol=1e-5)
    plain = roicli.Detector(prompt=NAMES, **options).score(picture(), BOXES).regions
    assert np.allclose(plain.logits, together.logits, atol=1e-3) == (not more)
    assert len(detector.score(picture(), []).detections) == 0
    assert len(detector.detect(picture(), []).detections) == 0


def test_detection_takes_the_detectors_boxes_and_fit(options, dinov2):
    result = roicli.Detector(prompt=NAMES, threshold=0, **options).detect(picture())
    plain = roicli.Detector(precision="fp32", **dinov2).detect(picture())
    assert set(result.detections.labels) == set(NAMES)
    np.testing.assert_array_equal(result.proposals.boxes, plain.proposals.boxes)
    np.testing.assert_array_equal(result.regions.boxes[:, 1], plain.regions.boxes[:, 1])
    np.testing.assert_array_equal(result.regions.fit, plain.regions.fit)


def test_a_trained_class_keeps_its_score_unless_siglip_sees_something_else(options):
    prompt = Prompt.of(["okapi", "Couch", "RBC"], options["siglip"], CPU)
    prompt = replace(prompt, synonyms=((), (), ("couch", "sofa"), ()))
    namer = named.Namer(prompt, ("", "rbc", "sofa"), "fp32", CPU, 1, crops=False)
    from_siglip = torch.tensor([[0.5, 0.1, 0.4, 0], [0.675, 0.3, 0.025, 0]])
    shares = namer.combined(from_siglip, torch.tensor([[0.2, 0.2, 0.6]] * 2))
    torch.testing.assert_close(shares, torch.tensor([[0.1, 0.1, 0.6, 0.2], [0.2, 0.3, 0.3, 0.2]]))


def test_too_many_scores_for_an_image_are_refused(options, monkeypatch):
    monkeypatch.setattr(named, "MAX_SCORES", 11)
    with pytest.raises(roicli.InputError, match="4 boxes times 3 names"):
        roicli.Detector(prompt=NAMES, **options).score(picture(), BOXES)


def test_other_names_are_not_resumed_and_their_file_is_not_replaced(run):
    write("names.csv", "Zebra\nDOG\n")
    assert run("detect", "a.png", "--prompt", "names.csv", "-o", "out.jsonl").code == 0
    assert run("detect", "a.png", "--prompt", "Zebra,DOG", "-o", "out.jsonl", "--resume").code == 0
    assert (
        "prompt was" in run("detect", "a.png", "--prompt", "DOG", "-o", "out.jsonl", "--resume").err
    )
    assert (
        "is read by this run"
        in run("score", "a.png", "--prompt", "names.csv", "-o", "names.csv").err
    )
    assert "only used with --prompt" in run("score", "a.png").err


def test_eval_measures_the_names(run):
    shapes_dataset("data", train=0, val=2)
    ran = run("eval", "data", "--split", "val", "--prompt", "red,blue", "--format", "json")
    assert ran.code == 0 and "know no" not in ran.err and "red" in ran.out


@pytest.mark.slow
def test_ray_gives_the_same_records(run):
    arguments = ("score", "a.png", "--prompt", "Zebra,DOG", "--device", "cpu", "--refine")
    assert run(*arguments, "--ray", "local").records == run(*arguments).records
