"""train.py's arguments: what they select, and the one line that a wrong one gives."""

import os
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest
from command_helpers import (
    GREEN,
    QUICK,
    RED,
    ROOT,
    blank_figures,
    classification_folder,
    detection_folder,
    files,
    refusal,
    results,
    start,
)
from folder_writers import put

import train
from support.options import Options
from support.run import benchmarks, plots
from support.run.catalogue import METHODS


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    blank_figures(monkeypatch)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", "give --tasks"),
        ("--resume", "holds no run to resume"),
        ("--tasks odinm14", "odinm13, polyp4, dr, amd, multilabel"),
        ("--tasks odinm14 --data .", "odinm13, polyp4, dr, amd, multilabel"),
        ("--tasks boxes --method ipda", ", ".join(METHODS)),
        ("--tasks boxes,absent", "absent: no such folder"),
        ("--tasks odinm13 --data absent", "absent: no such folder"),
        ("--tasks polyp --data .", "polyp: no such folder"),
        ("--tasks boxes,broken", "labels.json"),
        ("--tasks boxes,damaged", "1.png"),
        ("--tasks boxes --shot 0", "--shot"),
        ("--tasks boxes --shot few", "--shot"),
        ("--tasks boxes --seed -1", "--seed"),
        ("--tasks boxes --shots 1", "--shots"),
        ("--tasks boxes --method tore", "tore is no method for detection"),
        ("--tasks labels --method idpa", "idpa is no method for classification"),
        ("--tasks boxes,labels", "one run cannot mix"),
        ("--tasks boxes,polyp", "one run cannot mix"),
        ("--tasks boxes,./boxes", "two tasks named 'boxes'"),
        ("--tasks boxes --imbalance 5", "--imbalance is for classification"),
        ("--tasks boxes --names stop=lesion", "the classes are spot"),
        ("--tasks boxes --names spot=" + "long" * 20, "limit is 63"),
        ("--tasks boxes --out boxes/run", "lies inside boxes"),
        ("--tasks boxes --backbone pretrained --weights absent --out a/b/c", "config.json"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_is_one_line_before_any_training(given, expected, tmp_path, monkeypatch, capsys):
    detection_folder(Path("boxes"), RED, train=1, test=1)
    classification_folder(Path("labels"), GREEN, ["a", "b"], 1)
    put(Path("broken"), {"0.png": (8, 8), "labels.json": '{"images": [{"id": 0,'})
    image = detection_folder(Path("damaged"), GREEN, train=1, test=2) / "test/1.png"
    image.write_bytes(image.read_bytes()[:500])
    before = files(tmp_path)
    monkeypatch.delattr("continual.learn")
    assert expected in refusal(capsys, train.main, [*QUICK, *given.split()])
    assert files(tmp_path) == before


def test_no_network_and_an_empty_cache_is_one_line(tmp_path):
    hub = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, ROOT / "train.py", "--tasks", "polyp", "--shot", "1"]
    done = subprocess.run(command, env=os.environ | hub, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "cannot download" in line and "--weights" in line
    assert not Path("runs").exists()


def test_help_lists_the_methods(capsys):
    with pytest.raises(SystemExit, match="0"):
        train.main(["--help"])
    assert ",".join(METHODS) in "".join(capsys.readouterr().out.split())


def test_phantoms_say_so_everywhere(monkeypatch, capsys):
    notes = {}
    for name in ("matrix", "histories", "losses", "routing", "examples"):

        def plot(path, *arguments, name=name):
            notes[name] = arguments[-1]
            path.touch()

        monkeypatch.setattr(plots, name, plot)
    start(Path("run"), ["Kvasir", "nuclei"], "--shot", 1, "--max-test", 1)
    assert "AP on phantom data" in capsys.readouterr().out
    assert results(Path("run"))["source"] == {"polyp": "phantom", "nuclei": "phantom"}
    assert list(notes.values()) == ["phantom data"] * 5


def test_without_out_each_run_takes_a_new_folder_and_resume_the_last():
    detection_folder(Path("a"), RED), detection_folder(Path("b"), GREEN)
    command = [*QUICK, "--method", "zero-shot", "--tasks"]
    train.main([*command, "a"])
    Path("runs/run-2").mkdir()  # all that a run leaves if it is killed in its first task
    train.main([*command, "b", "--resume"])
    train.main([*command, "a,b"])
    found = {path.name: results(path)["tasks"] for path in Path("runs").iterdir()}
    assert found == {"run": ["a"], "run-2": ["b"], "run-3": ["a", "b"]}


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
def test_without_out_an_unrelated_run_is_never_touched(flag):
    detection_folder(Path("a"), RED), detection_folder(Path("b"), GREEN)
    command = [*QUICK, "--method", "zero-shot", "--tasks"]
    train.main([*command, "a"])
    before = Path("runs/run/pool.safetensors").read_bytes()
    train.main([*command, "b", flag])  # as if stopped in its first task, which leaves no folder
    assert Path("runs/run/pool.safetensors").read_bytes() == before
    train.main([*command, "a", flag])
    found = {path.name: results(path)["tasks"] for path in Path("runs").iterdir()}
    assert found == {"run": ["a"], "run-2": ["b"]}


def located(**options):
    return benchmarks.locate(Options(**options))


def test_seeds_give_the_papers_orders_or_a_shuffle():
    def order(seed):
        return [benchmarks.PAPER_NAMES[place.name] for place in located(tasks="odinm13", seed=seed)]

    assert order(0)[:4] == ["DFUC", "Kvasir", "OpticN", "BCCD"]
    assert order(5)[:4] == ["OpticN", "BCCD", "BreastT", "Meneng"]
    assert order(10)[:4] == ["CPM-17", "BreastC", "Luna16", "Kvasir"]
    assert order(7) == order(7) != order(8)
    assert all(sorted(order(seed)) == sorted(order(0)) for seed in (5, 7, 10))


def test_tasks_are_found_by_either_name_in_a_long_list_or_under_home(tmp_path, monkeypatch):
    Path("KVASIR").mkdir()
    assert located(tasks="polyp", data=".")[0][:2] == ("polyp", Path("KVASIR"))
    names = [f"a_rather_long_task_name_{i}" for i in range(20)]
    assert [place.name for place in located(tasks=",".join(names), data=".")] == names
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert [place.folder for place in located(tasks="~/a,~/b")] == [tmp_path / "a", tmp_path / "b"]


def test_a_table_can_be_a_task():
    classification_folder(Path("clinic"), RED, ["a", "b"], 3)
    Path("clinic/train.csv").rename("clinic/grades.csv")
    start(Path("run"), ["clinic/grades.csv"], "--method", "linear")
    assert results(Path("run"))["covers"] == ["grades"]


def test_a_task_with_nothing_to_score_is_still_learned(capsys):
    folder = detection_folder(Path("a"), RED, train=1, test=0)
    (folder / "test/_annotations.coco.json").unlink()
    start(Path("run"), [folder])
    assert results(Path("run"))["matrix"] == [[None]] and results(Path("run"))["FAP"] is None
    assert "covers no task" in capsys.readouterr().out


def test_images_without_boxes_report_false_positives(capsys):
    empty = {"train/0.png": (32, 32), "train/0.txt": "0 .5 .5 .4 .4", "classes.txt": "spot"}
    empty |= {"test/0.png": (32, 32), "test/0.txt": "0 .5 .5 .4 .4"}
    empty |= {"test/1.png": (32, 32), "test/1.txt": ""}
    start(Path("run"), [put(Path("a"), empty)])
    count = results(Path("run"))["scores"]["a"]["false_positives_per_empty_image"]
    assert f"a: {count:.2f} false positives per test image" in capsys.readouterr().out


def test_imbalance_thins_the_training_images_only():
    classification_folder(Path("eyes"), RED, ["a", "b", "c"], 4)
    options = Options(tasks="eyes", imbalance=4)
    task, _ = benchmarks.load_task(benchmarks.locate(options)[0], options)
    assert sorted(Counter(sample.labels for sample in task.train).values()) == [1, 2, 4]
    assert len(task.test) == 12
    start(Path("run"), ["eyes"], "--imbalance", 4)
    assert results(Path("run"))["task_settings"]["eyes"]["imbalance"] == 4


def test_the_package_lists_every_module():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert set(project["tool"]["setuptools"]["py-modules"]) == {p.stem for p in ROOT.glob("*.py")}
