"""The lab's checks pass its solutions, and fail its blanks and the likely mistakes."""

import json
import sys
from pathlib import Path
from types import ModuleType

import pytest
from command_helpers import blank_figures

import train
from docs.lab import check, solutions
from support.backbones.tiny import VISION

MISTAKES = [
    (1, "sum(lost) / (N - 1)", "sum(lost) / N"),
    (1, "sum(last) / N", "sum(row[-1] for row in AP) / N"),
    (2, " / math.sqrt(x.shape[-1])", ""),
    (2, "return p + alpha", "return alpha"),
    (3, " / math.sqrt(x.shape[-1])", " / x.shape[-1]"),
    (3, "return weights(x, f) @ f", "return (1 - lam) * (weights(x, f) @ f)"),
    (4, "m = m * (gate", "m = (gate"),
    (4, "block(h + e_k)", "block(h)"),
    (5, "torch.zeros(width)", "torch.randn(width)"),
    (5, "nn.Parameter(torch.zeros(width))", "torch.zeros(width)"),
]


@pytest.mark.parametrize("exercise", check.CHECKS)
def test_the_solution_is_right(exercise, capsys):
    check.main([str(exercise), "--solution"])
    assert capsys.readouterr().out == f"Exercise {exercise}: right\n"


@pytest.mark.parametrize("exercise", check.CHECKS)
def test_a_blank_is_not_written_yet(exercise):
    with pytest.raises(SystemExit, match=f"Exercise {exercise}: not written yet"):
        check.main([str(exercise)])


@pytest.mark.parametrize("exercise, right, wrong", MISTAKES)
def test_a_mistake_is_caught(exercise, right, wrong, monkeypatch):
    source, answers = Path(solutions.__file__).read_text("utf-8"), ModuleType("answers")
    exec(source.replace(right, wrong), vars(answers))
    monkeypatch.setattr(check, "exercises", answers)
    with pytest.raises(SystemExit, match="not right yet"):
        check.main([str(exercise)])


def test_the_file_of_answers_is_a_method(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    blank_figures(monkeypatch)
    small = "--tasks polyp,brain_tumor --shot 1 --backbone random --epochs 0.5 --max-test 2"
    train.main([*small.split(), "--method", solutions.__file__, "--out", str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_bytes())
    assert results["trainable_parameters"] == 2 * VISION.width and len(results["matrix"]) == 2
