"""The claims' statistics against tables and worked examples, and the command on toy claims."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from command_helpers import GREEN, RED, blank_figures, detection_folder, refusal, results

import train
from baselines.sam import as_boxes
from support import claims
from support.claims import CLAIMS, Claim, Trial
from support.options import arms, choose_method
from support.phantoms import spots

FLAGS = "--backbone random --size 32 --min-views 1 --views-per-image 1 --epochs 1"
TOY = Trial(
    f"{FLAGS} --vocabulary routed", (1, 2), "--seed 1000", partial(spots.lookalikes, count=2)
)


@pytest.mark.parametrize(("df", "t"), [(1, 12.706), (2, 4.303), (4, 2.776), (17, 2.110)])
def test_the_interval_is_that_of_students_printed_table(df, t):
    gaps = list(range(df + 1))
    found, error = claims.paired(gaps), np.std(gaps, ddof=1) / np.sqrt(df + 1)
    assert (found["high"] - found["gain"]) / error == pytest.approx(t, abs=0.001)


def test_a_paired_interval_worked_example():
    """Gaps of 1 to 5 have mean 3 and standard error √(1/2)."""
    found = claims.paired([1, 2, 3, 4, 5])
    assert (found["low"], found["high"]) == pytest.approx((1.037, 4.963), abs=0.002)
    assert found["verdict"] == "held"
    verdicts = [
        claims.paired(gaps)["verdict"] for gaps in ([-1, -1.1, -1], [3, -1, 2], [0, 0], [2])
    ]
    assert verdicts == ["reversed", "no gain", "no gain", "one pair"]


def judged(trial=TOY, **scores):
    """Per arm and seed, a score or the tasks' scores."""
    found = {
        arm: [
            {"score": x if isinstance(x, dict) else {"a": x}, "source": "real", "bound": False}
            for x in seeds
        ]
        for arm, seeds in scores.items()
    }
    return claims.judge(Claim("", trial, list(scores)), found)


def test_a_claim_is_judged_against_the_stronger_control_and_must_beat_both():
    found = judged(idea=[10, 10, 10], weak=[1, 1.1, 0.9], strong=[8, 8.1, 7.9])
    assert (found["control"], found["gain"], found["verdict"]) == ("strong", 2, "held")
    assert judged(idea=[10] * 3, wild=[0, 0, 15], strong=[8, 8.1, 7.9])["verdict"] == "no gain"


def test_scores_are_paired_by_task_and_seed_and_a_built_problems_by_seed():
    scores = {"idea": [{"a": 11, "b": 52}, {"b": 33, "a": 4}]}
    scores["other"] = [{"b": 50, "a": 10}, {"a": 0, "b": 30}]
    assert judged(Trial(""), **scores)["against"]["other"] == claims.paired([1, 2, 3, 4])
    assert judged(TOY, **scores)["against"]["other"] == claims.paired([1.5, 3.5])


def searched(monkeypatch, score, entries):
    seen = set()

    def run(trial, given, due, out):
        seen.add((given["seed"], given["eval_split"]))
        return {entry: [{"score": {"a": score(*entry.split(":lr="))}}] for entry in due}

    monkeypatch.setattr(claims, "run", run)
    trial = Trial(FLAGS, problem=TOY.problem)
    found = claims.tuned(trial, claims.settings(trial, {"seed": "3"}), entries, None)
    assert seen == {("1000", "unused")}
    return found


def test_the_search_climbs_to_each_arms_best_rate_on_other_seeds_and_images(monkeypatch):
    peaks = {"naive": 1, "idpa": 0.003}

    def score(arm, rate):
        return -abs(np.log(float(rate) / peaks[arm]))

    assert searched(monkeypatch, score, [*peaks, "SAM"]) == ["naive:lr=1", "idpa:lr=0.003", "SAM"]


def test_the_search_climbs_out_of_rates_that_change_nothing(monkeypatch):
    assert searched(monkeypatch, lambda _, rate: rate == "1", ["naive"]) == ["naive:lr=1"]


@pytest.mark.slow
def test_the_command_runs_only_what_is_missing(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(CLAIMS, "toy", Claim("A toy claim", TOY, ["idpa", "naive"]))
    monkeypatch.setattr(claims, "FURTHER", 0)
    ran, trained = [], claims.trained

    def noted(given, *more, told):
        method, trunk, record = trained(given, *more, told=told)
        ran.append((given["method"], given["seed"], np.mean(list(record["score"].values()))))
        return method, trunk, record

    monkeypatch.setattr(claims, "trained", noted)
    argv = ["toy", "--out", str(tmp_path / "runs"), "--json", str(tmp_path / "v.json")]
    claims.main([*argv, "--seed", "1"])
    claims.main(argv)
    search = [("idpa", 1000)] * 3 + [("naive", 1000)] * 3
    assert [r[:2] for r in ran] == [*search, ("idpa", 1), ("naive", 1), ("idpa", 2), ("naive", 2)]
    found = json.loads((tmp_path / "v.json").read_text())["toy"]
    assert found["gain"] == pytest.approx(np.dot([r[2] for r in ran[6:]], [0.5, -0.5] * 2))
    assert found["low"] <= found["gain"] <= found["high"]
    assert "| A toy claim | phantom (bound) | 2 " in capsys.readouterr().out


@pytest.mark.slow
def test_an_arm_scores_and_forgets_as_under_train_py(tmp_path, monkeypatch):
    blank_figures(monkeypatch)
    monkeypatch.chdir(tmp_path)
    for name, colour in ("a", RED), ("b", GREEN):
        detection_folder(tmp_path / "data" / "det" / name, colour, (name,))
    trial = Trial(f"{FLAGS} --tasks a,b --size 64 --epochs 3 --lr 0.001", [4])
    given = claims.settings(trial, {"data": "data"})
    ((found,),) = claims.run(trial, given, ["sequential"], tmp_path / "claims").values()
    train.main(f"{trial.flags} --data data/det --method sequential --seed 4 --out run".split())
    alone = results(tmp_path / "run")
    assert list(found["score"].values()) == alone["matrix"][-1] and not found["bound"]
    assert found["kept"] == {"a": -alone["FFP"]} and alone["FFP"] != 0


@pytest.mark.parametrize(
    ("argv", "says"),
    [
        (["ipgg"], "no claim is named 'ipgg'"),
        (["ipg", "--seed", "1000"], "rates are chosen on 1000"),
        (["ipg", "--seed", "x"], "whole numbers"),
        (["table4", "--data", "absent"], "absent: no such folder"),
        (["dpa", "table4", "--data", "."], "polyp"),
        (["ipg", "--json", "."], "not a plain file"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(argv, says, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert says in refusal(capsys, claims.main, argv) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", CLAIMS)
def test_a_claim_has_arms_that_train_py_takes_and_enough_pairs(name):
    _, trial, entries, measure = CLAIMS[name]
    given = claims.settings(trial, {})
    search = claims.parse(trial.search.split())
    kind = "classification" if "tore" in entries else "detection"
    for entry in entries:
        own, *_ = arms(given | {"method": claims.REFERENCES.get(entry, entry)}).values()
        choose_method(given | own, kind)
    assert {seed for _, seed in arms(search)} <= set(claims.SEARCH_SEEDS) - set(trial.seeds)
    pairs_a_seed = 1 if trial.problem else 3 - (measure == "kept")  # real trials have three tasks
    assert len(trial.seeds) * pairs_a_seed >= 18
    assert trial.problem or search["eval_split"] == "unused"


def test_a_masks_box_covers_its_pixels_and_an_empty_mask_has_none():
    masks = -torch.ones(2, 8, 8)
    masks[1, 2:4, 1:6] = 1
    kept, boxes = as_boxes(masks)
    assert kept.tolist() == [False, True] and (8 * boxes).tolist() == [[1, 2, 6, 4]]


def test_only_its_hue_marks_a_lookalike_lesion():
    (task,) = spots.lookalikes(0, count=1)
    (other,) = spots.lookalikes(1, count=1)

    def hues(task):
        found = []
        for sample in task.train + task.test:
            hsv = sample.load().convert("HSV")
            found += [hsv.getpixel(tuple((box[:2] + box[2:]) // 2))[0] for box in sample.boxes]
        return np.exp(2j * np.pi * np.array(found) / 255)

    assert abs(hues(task).mean()) > 0.99 and abs(hues(task).mean() - hues(other).mean()) > 0.2
