"""The notebook's cells run in order, at a tiny size, and do what its text says."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from toy_tasks import quick_probe

CELLS = json.loads((Path(__file__).parents[1] / "docs/tour.ipynb").read_bytes())["cells"]
CODE = [cell for cell in CELLS if cell["cell_type"] == "code"]
TINY = {"BACKBONE": "random", "SHOT": 1, "TESTS": 2, "EPOCHS": 0.25, "SPECKS": 3}


def test_it_is_stored_without_outputs():
    assert all(cell["outputs"] == [] and cell["execution_count"] is None for cell in CODE)


def test_its_cells_run(monkeypatch):
    pictures, names = [], {}
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: (pictures.append(plt.gcf()), plt.close()))
    monkeypatch.delattr("subprocess.run")  # nothing is installed
    monkeypatch.setattr("classifier.tuned_probe", quick_probe)
    for cell in CODE:
        exec(compile("".join(cell["source"]), cell["id"], "exec"), names)
        if "parameters" in cell["metadata"].get("tags", []):
            assert TINY.keys() <= names.keys()
            names |= TINY
    assert len(pictures) == 9 and all(axes.has_data() for f in pictures for axes in f.axes)
    assert names["similarity"].argmax(1).tolist() == [0, 0, 1, 1, 2, 2]
    assert names["pooled"][0][0] == names["pooled"][-1][0]
    moved = torch.tensor(names["effect"])  # by DPA's prompts, at each image size
    assert moved[0] > 0 and moved.allclose(moved[0], rtol=1e-3)
