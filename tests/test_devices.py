"""A GPU gives the CPU's results, and a training step neither reads from nor waits for the CPU.

The first needs CUDA. The second runs everywhere on the `meta` device, whose tensors have no values:
reading one, which would stall a GPU, raises.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import methods
from classifier import Head
from data import Sample, Task, training_views
from support.backbones import tiny
from support.backbones.cache import Trunk
from support.backbones.weights import freeze
from support.options import completed
from support.phantoms.shapes import shapes
from support.run.catalogue import METHODS

CASES = [pytest.param(n, k, {}, id=f"{n}-{k}") for n, m in METHODS.items() for k in m.lr if m.lr[k]]
CASES += [
    pytest.param("idpa", "detection", {"sites": "vtf", "dpa": dpa}, id=f"vtf-dpa={dpa}")
    for dpa in (True, False)
]


def scene(seed):
    image, boxes, _ = shapes(seed, 64)
    return Sample(str(seed), str(seed), lambda: image, image.size, (seed % 2,), boxes[:1])


def before_first_step(name, kind, changes, device, precision="fp32"):
    """A method and its trunk, the first batch, and the parameters to train."""
    given = {"backbone": "random", "size": 64, "min_views": 2, "views_per_image": 1} | changes
    options, device = completed(given, kind, METHODS[name]), torch.device(device)
    model = tiny.load(kind, METHODS[name].top_blocks(options), False, device)
    trunk = Trunk(freeze(model, device, precision))
    task = Task("t", kind, "phantom", ["a", "b"], ["a", "b"], train=[scene(0), scene(1)])
    torch.manual_seed(0)
    method = METHODS[name](model, options)
    method.grow(task)
    method.to(device)
    views = training_views(task, options)
    trained = [p for group in method.begin(views, trunk) for p in group["params"]]
    trained = [p for p in [*trained, *method.head(-1).parameters()] if p.requires_grad]
    return method, trunk, trunk(views), trained


class OneDevice(TorchDispatchMode):
    """Raises where CUDA would. `meta` alone lets some operations mix devices."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t) and t.dim()]
        if len({t.device for t in tensors}) > 1:
            raise RuntimeError(f"{func} mixes devices")
        return func(*args, **kwargs or {})


def test_the_guard_catches_a_tensor_left_on_the_cpu():
    with OneDevice(), pytest.raises(RuntimeError, match="mixes devices"):
        torch.ones(2, 2, device="meta") @ torch.ones(2, 2)


@pytest.mark.parametrize(("name", "kind", "changes"), CASES)
def test_a_training_step_stays_on_its_device(name, kind, changes, monkeypatch):
    # Choosing instances and fitting a probe read values, once a task and before any step.
    monkeypatch.setattr(methods, "choose_instances", lambda labels, M: slice(None))
    monkeypatch.setattr(Head, "start", lambda head, batches: None)
    method, trunk, batch, trained = before_first_step(name, kind, changes, "meta")
    with OneDevice():
        method.train().loss(batch, trunk).backward()
    assert {p.grad.device.type for p in trained if p.grad is not None} == {"meta"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        ("idpa", "detection", {"sites": "vtf"}),
        ("naive", "detection", {}),
        ("tore", "classification", {"gate": "off"}),  # rounding could flip a learned gate
    ],
)
def test_cpu_and_gpu_agree(name, kind, changes, precision, tolerance):
    results = []
    for where in (("cpu", "fp32"), ("cuda", precision)):
        method, trunk, batch, trained = before_first_step(name, kind, changes, *where)
        torch.manual_seed(1)
        for p in trained:  # away from the zeros at which an expert does nothing
            p.data += 0.1 * torch.randn(p.shape).to(p)
        output, loss = method.eval()(batch, -1), method.loss(batch, trunk)
        loss.backward()
        gradient = torch.cat([p.grad.flatten() for p in trained if p.grad is not None])
        compared = {"query": batch.query, "loss": loss, **output._asdict()}
        results.append(compared | ({"gradient": gradient} if precision == "fp32" else {}))
    for part, expected in results[0].items():
        error = (results[1][part].cpu() - expected).norm()
        assert error <= tolerance * expected.norm(), part
