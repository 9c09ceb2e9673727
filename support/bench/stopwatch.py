"""Measuring time and memory so that two figures can be compared.

A shared machine speeds up and slows down by the second. The jobs of a ratio therefore take turns,
after a warm-up, and each reports its median. On one thread the clock is the CPU time, which leaves
out the waits for a core.
"""

import platform
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Job = Callable[[], Any]
Name = TypeVar("Name", bound=Hashable)


def race(jobs: Mapping[Name, Job], device: torch.device, rounds: int) -> dict[Name, float]:
    """Each job's median seconds."""
    seconds: dict[Name, list[float]] = {name: [] for name in jobs}
    for _ in range(1 + rounds):
        for name, job in jobs.items():
            began = _now(device)
            job()
            seconds[name].append(_now(device) - began)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def _now(device: torch.device) -> float:
    getattr(torch, device.type).synchronize()
    alone = device.type == "cpu" and torch.get_num_threads() == 1
    return time.process_time() if alone else time.perf_counter()


def step_bytes(loss: Callable[[], Tensor], weights: nn.Module, device: torch.device) -> int:
    """What a training step needs besides the weights.

    On CUDA that is the allocator's peak. The CPU keeps no such count, so there it is the
    activations that are saved for the backward pass.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss().backward()
        return torch.cuda.max_memory_allocated() - before
    saved: dict[int, Tensor] = {}  # by address: views share their memory

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss().backward()
    for parameter in weights.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())


def hardware(device: torch.device) -> str:
    info = Path("/proc/cpuinfo")  # on Linux, platform.processor() is blank
    lines = info.read_text().splitlines() if info.exists() else []
    named = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    cpu = next(named, platform.processor())
    cpu += f" ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    return f"{torch.cuda.get_device_name()} with {cpu}" if device.type == "cuda" else cpu
