"""`python ipg.py` and its kin save a figure, and the values in it show what its title says."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dpa import DecoupledPromptAttention, PromptAttention
from support.claims import figures as demos


@pytest.mark.parametrize("name", ["ipg", "dpa", "recursion"])
def test_running_a_concept_saves_one_figure(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[1] / f"{name}.py"), run_name="__main__")
    assert [path.name for path in tmp_path.iterdir()] == [f"{name}.png"]
    assert capsys.readouterr().out == f"Saved {name}.png\n"
    with Image.open(f"{name}.png") as figure:
        assert np.asarray(figure.convert("L")).std() > 10


def test_each_prompt_comes_to_attend_to_one_class():
    before, after, labels, crops, _ = demos.ipg_attention()
    own = labels == torch.arange(3)[:, None]
    assert (before * own).sum(1).max() < 0.6 and (after * own).sum(1).min() > 0.9
    assert len(crops) == len(labels)


def test_the_prompts_weight_falls_under_pa_and_not_under_dpa():
    lengths, dpa = [10, 100, 10_000], DecoupledPromptAttention(32)
    dpa.lam.data += 0.5
    shares = np.array([[10 / (10 + L), L / (10 + L)] for L in lengths])
    coupled = demos.attention_weights(PromptAttention(32), lengths)
    assert coupled.numpy() == pytest.approx(shares, rel=0.1)
    assert np.allclose(demos.attention_weights(dpa, lengths), [0.5, 1], atol=1e-4)


def test_tokens_leave_at_every_step_and_lesions_stay_longest():
    _, trace, lesion = demos.recursion_trace()
    first, second, third = trace.active.mean(1)
    assert 0.7 > first > second > third > 0.1
    depth = trace.active.sum(0)
    assert depth[lesion == 1].mean() > depth[lesion == 0].mean() + 1
