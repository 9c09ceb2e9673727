"""The benchmark measures what it says. Nothing here depends on how fast the machine is."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from support.bench import runs, stopwatch
from support.bench import table as bench
from support.bench.workloads import Sizes, Workloads
from transformer import Shape

CPU = torch.device("cpu")
SMALL = Sizes(Shape(32, 4, 2, 64), Shape(16, 1, 2, 32), Shape(32, 1, 2, 64), 16, (64, 96), 16, 64)


@pytest.fixture(scope="module")
def work():
    return Workloads(SMALL, CPU, random=True)


def test_jobs_take_turns_and_report_their_median_after_a_warm_up(monkeypatch):
    clock, order = [0], []
    durations = {"a": [1000, 1, 9, 2], "b": [0, 5, 4, 30]}

    def job(name):
        order.append(name)
        clock[0] += durations[name].pop(0)

    clocks = SimpleNamespace(perf_counter=lambda: clock[0], process_time=lambda: clock[0])
    monkeypatch.setattr(stopwatch, "time", clocks)
    assert stopwatch.race({"a": lambda: job("a"), "b": lambda: job("b")}, CPU, 3) == dict(a=2, b=5)
    assert "".join(order) == "abababab"


def test_saved_activations_leave_out_weights_and_count_shared_memory_once():
    layers, x = nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 2)), torch.ones(5, 3)
    # The first layer saves x. tanh saves its output, which the second layer saves too.
    assert stopwatch.step_bytes(lambda: layers(x).sum(), layers, CPU) == 4 * (5 * 3 + 5 * 7)


def test_the_whole_run_is_the_sum_over_its_tasks_and_cells():
    seconds = 0
    for task in range(13):
        seconds += 12 * 7 + 42 * 100
        seconds += sum(32 * (7 if old == task else 1) for old in range(task + 1))
    assert bench.whole_run(step=100, image=7, repeat=1, views=12, steps=42) == seconds


def test_both_ways_of_calling_transformers_do_the_same_job(work):
    as_called, names_kept = work.peer("fp32")
    torch.testing.assert_close(names_kept(), as_called())


@pytest.mark.parametrize("cached", [True, False])
def test_only_the_plain_protocol_runs_the_trunk_again(work, cached):
    passes = []
    jobs = work.train(work.learner("fp32"), cached), work.examine("fp32", cached)
    with work.models["fp32"].vit.embed.register_forward_hook(lambda *_: passes.append(1)):
        for job in jobs * 2:
            job()
    assert len(passes) == (0 if cached else 2 * (len(work.views) + len(work.samples)))


def test_the_table_has_every_measure_and_says_that_the_weights_are_random(work):
    table = bench.table(work, rounds=1)
    measures = [
        "names kept",
        "matrix product",
        "plain protocol",
        "gathered",
        "96 px",
        "activations",
    ]
    assert [measure for measure in measures if measure not in table] == []
    assert ("against ours in fp32" in table) == (work.fastest != "fp32")
    assert "Seeded random weights" in table


def test_each_checkout_runs_its_own_code_on_the_same_task(tmp_path, monkeypatch, capsys):
    for name, megabytes in ("ours", 1), ("other", 200):
        (folder := tmp_path / name).mkdir()
        train = f"import sys; print(sys.argv, file=open('log', 'a')); b'1' * {megabytes}_000_000"
        (folder / "train.py").write_text(train)
        predict = "Predictor = lambda run, device: lambda file: print(file, file=open('log', 'a'))"
        (folder / "predict.py").write_text(predict)
    monkeypatch.setattr(runs, "HERE", tmp_path / "ours")
    bench.main(["--against", str(tmp_path / "other"), "--max-test", "2", "--device", "cpu"])
    ours, other = ((tmp_path / name / "log").read_text().splitlines() for name in ("ours", "other"))
    assert ours[0].split("--out")[0] == other[0].split("--out")[0] and "idpa+" in ours[0]
    assert ours[0] != other[0] and ours[1:] == other[1:] and len(set(ours[1:])) == 2
    assert re.search(r"peak memory.* 0\.0\d GB.* 0\.2\d GB", capsys.readouterr().out)


def test_each_run_of_a_comparison_is_timed_beside_its_own_score(tmp_path, monkeypatch, capsys):
    for name, score in ("a", 12.5), ("b", 31):
        (folder := tmp_path / "runs" / name).mkdir(parents=True)
        (folder / "pool.safetensors").touch()
        (folder / "results.json").write_text(f'{{"FAP": {score}, "training_seconds": {2 * score}}}')
    predict = "Predictor = lambda run, device: lambda file: print(run[-1], file=open('log', 'a'))"
    (tmp_path / "predict.py").write_text(predict)
    monkeypatch.setattr(runs, "HERE", tmp_path)
    bench.main(["--runs", str(tmp_path / "runs"), "--max-test", "2", "--device", "cpu"])
    assert (tmp_path / "log").read_text().split() == list("aaabbb")  # a warm-up, and two images
    assert re.search(r"a .* 12\.50 .* 25 s .*\n.*b .* 31\.00 .* 62 s", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["--rounds", "0"], "'0' is not"),
        (["fast"], "no part"),
        (["--against", "x"], "no train.py"),
        (["--runs", "x"], "no comparison"),
    ],
)
def test_bad_options_are_refused_in_one_line(argv, cause, capsys):
    with pytest.raises(SystemExit, match="1"):
        bench.main(argv)
    assert re.fullmatch(rf"error: .*{cause}.*\n", capsys.readouterr().err)
