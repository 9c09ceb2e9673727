"""predict.py on stored runs of both kinds."""

import csv
import json
import shutil

import pytest
from command_helpers import (
    BLUE,
    GREEN,
    RED,
    blank_figures,
    classification_folder,
    detection_folder,
    files,
    predicted,
    refusal,
    results,
    start,
)
from folder_writers import put
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import predict
from predict import Predictor
from support.clinic.answering import Answerer
from support.run import plots

ODD = ("=1+1", "$x^$", "../a")  # a formula, broken mathematics, and a path


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A detection run whose names are all awkward, with its figures really drawn."""
    home = tmp_path_factory.mktemp("detection")
    tasks = [
        detection_folder(home / "cells", RED, ODD, 6, 6),
        detection_folder(home / "=$y^$", GREEN),
    ]
    start(home / "run", tasks, "--epochs", 4, "--examples")
    return home


@pytest.fixture(scope="module")
def eyes(tmp_path_factory):
    """Two domains, of which the second lacks a class, and a multi-label one."""
    home = tmp_path_factory.mktemp("classification")
    labels = {"full": ["a", "b", "c"], "partial": ["a", "c"], "multi": ["a", "b", "a;b"]}
    tasks = [
        classification_folder(home / n, c, labels[n]) for n, c in zip(labels, (RED, GREEN, BLUE))
    ]
    with pytest.MonkeyPatch.context() as patch:
        blank_figures(patch)
        start(home / "run", tasks)
    return home


@pytest.fixture
def to(tmp_path):
    return tmp_path / "rows.json"


@pytest.mark.parametrize("task", ["cells", "=$y^$"])
def test_pycocotools_gives_the_ap_that_the_run_reported(task, home, to):
    rows = predicted(home / "run", to, home / task / "test", "--threshold", 0)
    assert list(rows[0]) == ["file", "task", "label", "score", "box"]
    truth = COCO()
    truth.dataset = json.loads((home / task / "test/_annotations.coco.json").read_bytes())
    truth.dataset["info"] = {}
    for i, box in enumerate(truth.dataset["annotations"], 1):
        box |= {"id": i, "iscrowd": 0, "area": box["bbox"][2] * box["bbox"][3]}
    truth.createIndex()
    images = {str(home / task / "test" / i["file_name"]): i["id"] for i in truth.imgs.values()}
    classes = {c["name"]: c["id"] for c in truth.cats.values()}
    found = []
    for row in rows:
        x0, y0, x1, y1 = row["box"]
        ids = {"image_id": images[row["file"]], "category_id": classes[row["label"]]}
        found.append(ids | {"bbox": [x0, y0, x1 - x0, y1 - y0], "score": row["score"]})
    scorer = COCOeval(truth, truth.loadRes(found), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    reported = results(home / "run")["scores"][task]["AP"]
    assert reported > 5 and 100 * scorer.stats[0] == pytest.approx(reported, abs=0.5)


def test_python_gives_the_commands_rows_and_a_threshold_cuts_them(home, to):
    image, predictor = home / "cells/test/0.png", Predictor(home / "run", device="cpu")
    assert predictor(image) == predicted(home / "run", to, image)
    everything = predictor(image, threshold=0)
    assert len(predictor(image)) < len(everything)
    assert predictor(image, threshold=everything[2]["score"]) == everything[:3]


def test_task_bypasses_the_router(home, to, capsys):
    command = (home / "run", to, home / "cells/test/0.png", "--threshold", 0)
    routed, other = predicted(*command), predicted(*command, "--task", "=$y^$")
    assert predicted(*command, "--task", "cells") == routed
    assert {(row["task"], row["label"]) for row in other} == {("=$y^$", "spot")}
    both = sorted(routed + other, key=lambda row: -row["score"])
    assert predicted(*command, "--task", "all") == both
    assert "choose from all, cells, =$y^$" in refusal(capsys, predicted, *command, "--task", "z")


def test_unreadable_images_are_named_and_skipped(home, to, tmp_path, capsys):
    good = (home / "cells/test/0.png").read_bytes()
    content = {"a.png": good[:200], "b.jpg": "text", "c.dcm": "", "deep/d.png": good, "e.txt": ""}
    with pytest.raises(SystemExit) as stop:
        predicted(home / "run", to, put(tmp_path / "scans", content), "--threshold", 0)
    *warnings, error = capsys.readouterr().err.splitlines()
    assert stop.value.code == 1 and error == "error: 3 unreadable images skipped"
    assert [name in line for name, line in zip(content, warnings)] == [True] * 3
    assert {row["file"] for row in json.loads(to.read_bytes())} == {
        str(tmp_path / "scans/deep/d.png")
    }


def test_an_image_like_no_task_is_warned_of(home, to, tmp_path, capsys):
    predicted(home / "run", to, home / "cells/test")
    assert "resembles no learned task" not in capsys.readouterr().err
    Image.new("RGB", (80, 60), (0, 0, 255)).save(tmp_path / "blue.png")
    predicted(home / "run", to, tmp_path / "blue.png")
    assert "blue.png resembles no learned task" in capsys.readouterr().err


def test_names_stay_text_in_json_csv_and_pictures(home, to, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(home / "cells/test/0.png", "=2+2.png")
    more = ["--threshold", 0, "--task", "all", "--csv", "rows.csv", "--draw", "drawn"]
    rows = predicted(home / "run", to, "=2+2.png", *more)
    assert {row["label"] for row in rows} == {*ODD, "spot"}
    with open("rows.csv", encoding="utf-8", newline="") as file:
        table = list(csv.DictReader(file))
    assert {row["file"] for row in table} == {"'=2+2.png"}
    assert {row["task"] for row in table} == {"cells", "'=$y^$"}
    assert {row["label"] for row in table} == {"'=1+1", "$x^$", "../a", "spot"}
    assert [[float(r[k]) for k in ("x0", "y0", "x1", "y1")] for r in table] == [
        r["box"] for r in rows
    ]
    written = {path.as_posix() for path in files(tmp_path)}
    assert written == {"=2+2.png", "rows.json", "rows.csv", "drawn", "drawn/=2+2.png"}
    for picture in ("matrix.png", "curve.png", "routing.png", "examples.png"):
        assert Image.open(home / "run" / picture).width > 300


@pytest.mark.parametrize(
    ("draw", "drawn"), [(".", "0-2.png"), ("z", "z/0.png"), ("..", "../0.png")]
)
def test_drawings_overwrite_nothing_and_are_not_read_back(draw, drawn, home, to, tmp_path):
    image = (home / "cells/test/0.png").read_bytes()
    scans = put(tmp_path / "scans", {"0.png": image})
    (scans / "z").mkdir()
    rows = predicted(home / "run", to, scans, "--threshold", 0, "--draw", scans / draw)
    assert {row["file"] for row in rows} == {str(scans / "0.png")}
    assert (scans / "0.png").read_bytes() == image and (scans / drawn).is_file()


def test_ctrl_c_keeps_an_earlier_file(home, to, monkeypatch, capsys):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    to.write_text("earlier")
    monkeypatch.setattr(Answerer, "kept", interrupt)
    with pytest.raises(SystemExit, match="130"):
        predicted(home / "run", to, home / "cells/test")
    assert list(files(to.parent).values()) == [b"earlier"]


def test_wrong_arguments_are_one_line(home, tmp_path, capsys):
    run, image, file = home / "run", home / "cells/test/0.png", tmp_path / "rows"
    for given, expected in [
        ([tmp_path / "absent", image], "absent: no such folder"),
        ([tmp_path, image], "not a run folder"),
        ([run, tmp_path / "absent.png"], "absent.png: no such file"),
        ([run, tmp_path], "no images"),
        ([run, image, "--threshold", 50], "from 0 to 1"),
        ([run, image, "--json", tmp_path], "not a plain file"),
        ([run, image, "--json", file, "--csv", file], "a file each"),
        ([run], "required: images"),
    ]:
        assert expected in refusal(capsys, predict.main, list(map(str, given)))
    assert not files(tmp_path)


@pytest.mark.parametrize("domain", ["full", "partial", "multi"])
def test_classification_rows_give_the_accuracy_that_the_run_reported(domain, eyes, to):
    rows = predicted(eyes / "run", to, eyes / domain / "test")
    assert list(rows[0]) == ["file", "task", "label", "score"]
    right = []
    for line in (eyes / domain / "test.csv").read_text().splitlines()[1:]:
        name, labels = line.split(",")
        said = {row["label"] for row in rows if row["file"].endswith(name)}
        right.append(said == set(labels.split(";")))
    reported = results(eyes / "run")["scores"][domain]["ACC"]
    assert reported > 60 and 100 * sum(right) / len(right) == pytest.approx(reported)


@pytest.mark.parametrize(
    ("domain", "classes"), [("full", "abc"), ("partial", "ac"), ("multi", "ab")]
)
def test_threshold_0_gives_one_row_per_class(domain, classes, eyes, to):
    rows = predicted(eyes / "run", to, eyes / domain / "test/test2.png", "--threshold", 0)
    assert sorted((row["task"], row["label"]) for row in rows) == [(domain, c) for c in classes]
    total = sum(row["score"] for row in rows)
    assert total > 1.1 if domain == "multi" else total == pytest.approx(1, abs=1e-5)


def test_a_classifier_draws_its_verdict_and_its_depth_only_if_asked(
    eyes, to, tmp_path, monkeypatch, capsys
):
    image, notes = eyes / "full/test/test1.png", []
    (row,) = predicted(eyes / "run", to, image, "--draw", tmp_path, "--depth")
    assert f"full: b {row['score']:.2f}" in capsys.readouterr().out
    assert Image.open(tmp_path / "test1.png").width > 1000  # six panels
    monkeypatch.setattr(plots, "detections", lambda path, *rest: notes.append(rest[-1]))
    predicted(eyes / "run", to, image, "--draw", tmp_path)
    assert notes[0].startswith(f"full: b ({row['score']:.0%})") and len(notes) == 1


def test_a_method_that_must_be_told_the_task_says_so(home, to, tmp_path, monkeypatch, capsys):
    blank_figures(monkeypatch)
    start(tmp_path / "run", [home / "cells"], "--method", "single", "--tune-blocks", 1)
    command = (tmp_path / "run", to, home / "cells/test/0.png", "--threshold", 0)
    assert "must be told the task" in refusal(capsys, predicted, *command)
    assert predicted(*command, "--task", "cells")
