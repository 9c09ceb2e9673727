"""The claims' statistics against tables and worked examples, and the command on a toy register."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from baselines.sam import as_boxes
from support.claims import command, costs, trials, verdicts
from support.claims.register import CLAIMS
from support.claims.trials import Cell, Ledger, Trial
from support.claims.verdicts import Claim
from support.phantoms import spots

FLAGS = "--backbone random --size 32 --shot 1 --min-views 1 --views-per-image 1 --epochs 1"
TOY = Trial("Toy", FLAGS, (1, 2), problem=partial(spots.lookalikes, count=1))


@pytest.mark.parametrize(("df", "t"), [(1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042)])
def test_students_t_equals_the_printed_table(df, t):
    assert verdicts.student(df) == pytest.approx(t, abs=0.002 * t)


def test_a_paired_interval_worked_example():
    """Gaps of 1 to 5 have mean 3 and standard error √(1/2), whatever the seeds' own levels."""
    found = verdicts.paired([11, 52, 33, 4, 95], [10, 50, 30, 0, 90])
    assert (found["low"], found["high"]) == pytest.approx((1.037, 4.963), abs=0.002)
    assert found["verdict"] == "held"
    assert verdicts.paired([10, 50, 30], [11, 51.1, 31])["verdict"] == "reversed"
    assert verdicts.paired([3], [1]) == {
        "gain": 2,
        "low": None,
        "high": None,
        "verdict": "one seed",
    }


def judged(measure="score", **arms):
    found = {arm: [{measure: x, "source": "phantom"} for x in xs] for arm, xs in arms.items()}
    return verdicts.judge(Claim("", TOY, "idea", list(arms)[1:], (), measure), found)


def test_a_claim_is_judged_against_the_stronger_control_and_must_beat_both():
    found = judged(idea=[10, 10, 10], weak=[1, 1.1, 0.9], strong=[8, 8.1, 7.9])
    assert (found["control"], found["gain"], found["verdict"]) == ("strong", 2, "held")
    assert judged(idea=[10] * 3, wild=[0, 0, 15], strong=[8, 8.1, 7.9])["verdict"] == "within noise"
    assert judged("FFP", idea=[1, 1, 1], other=[6, 6.1, 5.9])["gain"] == 5


def test_the_search_climbs_to_each_arms_best_rate_on_seeds_of_its_own(tmp_path, monkeypatch):
    peaks, seen = {"naive": 3, "idpa": 0.03}, set()

    def scores(cell):
        seen.add((cell.seed, cell.trial.flags.endswith("--zoom 1")))
        arm, rate = cell.arm.split(":lr=")
        return {"score": -abs(np.log(float(rate) / peaks[arm]))}

    monkeypatch.setattr(trials, "_scores", scores)
    tuned = Ledger(tmp_path, {}).tuned(replace(TOY, search="--zoom 1"), list(peaks))
    assert tuned == ["naive:lr=3", "idpa:lr=0.03"] and seen == {(trials.SEARCH_SEED, True)}


def test_the_search_climbs_out_of_rates_that_change_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "_scores", lambda cell: {"score": cell.arm == "naive:lr=1"})
    assert Ledger(tmp_path, {}).tuned(replace(TOY, search=""), ["naive"]) == ["naive:lr=1"]


def test_the_command_runs_only_what_is_missing(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(CLAIMS, "toy", Claim("A toy claim", TOY, "idpa", ["naive"]))
    ran, train = [], trials.train
    monkeypatch.setattr(trials, "train", lambda cell: ran.append(cell[1:3]) or train(cell))
    argv = ["toy", "--out", str(tmp_path / "runs"), "--json", str(tmp_path / "v.json")]
    command.main([*argv, "--seed", "1"])
    command.main(argv)
    assert ran == [("idpa", 1), ("naive", 1), ("idpa", 2), ("naive", 2)]
    runs = {(r["arm"], r["seed"]): r for r in map(json.loads, map(read, tmp_path.glob("runs/*")))}
    gaps = [runs["idpa", seed]["score"] - runs["naive", seed]["score"] for seed in (1, 2)]
    found = json.loads(read(tmp_path / "v.json"))["toy"]
    assert found["gain"] == pytest.approx(np.mean(gaps)) and {"low", "high", "verdict"} < set(found)
    assert "| A toy claim" in capsys.readouterr().out
    assert 0 < runs["naive", 1]["share_v2t"] < 100 and "share_v2t" not in runs["idpa", 1]


def read(path):
    return path.read_text()


@pytest.mark.parametrize(
    ("argv", "says"),
    [
        (["ipgg"], "no claim is named 'ipgg'"),
        (["ipg", "--seed", "1000"], "rates are chosen on 1000"),
        (["table4", "--data", "absent"], "absent: no such folder"),
        (["ipg", "table4", "--data", "."], "polyp"),
        (["ipg", "--json", "notes.txt"], "needs the name of a .json file"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(argv, says, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="1"):
        command.main(argv)
    assert says in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_every_claims_arms_are_entries_that_train_py_takes():
    for claim in CLAIMS.values():
        trials.parse(f"{claim.trial.flags} {claim.trial.search or ''}".split())
        for arm in set(claim.arms) - set(trials.REFERENCES):
            trials.runs.find_method(trials.compare.entry_options(arm)["method"])
        assert trials.SEARCH_SEED not in claim.trial.seeds


def test_a_caption_asks_for_that_many_names():
    method = trials.train(Cell(replace(TOY, caption=70), "naive", 1))[0]
    assert len(set(method.names(0))) == 70 and method.names(0)[0] == "lesion"


def test_flops_are_at_least_those_of_the_blocks_and_not_twice_as_many():
    """Six blocks of width 128 on 5 tokens: 12 D² products a token, and the patches' embedding."""
    method = trials.train(
        Cell(replace(TOY, problem=partial(spots.specks, images=8, tests=1)), "linear", 1)
    )[0]
    by_hand = 2 * (6 * 5 * (12 * 128**2 + 2 * 5 * 128) + 4 * 768 * 128)
    assert costs.flops(method, method.tasks[0].test[0]) == pytest.approx(by_hand, rel=0.02)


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
