"""Whole commands, each in a process of its own: against another checkout, with `--cache`, and
predicting with each run of a comparison."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load_file

from data import InputError
from support.options import Options, parse
from support.run import report, store
from support.run.benchmarks import load_task, locate

HERE = Path(__file__).resolve().parents[2]
IMAGES = 3  # of each task, that are predicted after the run
# Both scripts use released names alone, so that they run in an older checkout too. A process
# inherits its parent's peak memory, so train.py gets a small parent.
_TRAIN = """
import json, resource, subprocess, sys
code = subprocess.call([sys.executable, "train.py", *sys.argv[1:]])
used, unit = resource.getrusage(resource.RUSAGE_CHILDREN), 1 if sys.platform == "darwin" else 1024
print(json.dumps([used.ru_utime + used.ru_stime, unit * used.ru_maxrss]))
sys.exit(code)
"""
_PREDICT = """
import json, sys, time, predict
device, run, *files = sys.argv[1:]
predictor = predict.Predictor(run, device=device)
predictor(files[0])
began = time.perf_counter(), time.process_time()
for file in files:
    predictor(file)
ended = time.perf_counter(), time.process_time()
print(json.dumps([(end - start) / len(files) for start, end in zip(began, ended)]))
"""


class Cost(NamedTuple):
    clock: float  # seconds
    cpu: float  # seconds of all threads, which other jobs on the machine disturb less
    memory: int = 0  # the process's peak, in bytes


def _python(checkout: Path, script: str, *arguments: object) -> list:
    command = [sys.executable, "-c", script, *map(str, arguments)]  # -c imports from `cwd` first
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
        raise InputError(f"{checkout}: the timed command failed ({cause})")
    return json.loads(done.stdout.splitlines()[-1])


def _train(checkout: Path, *flags: object) -> Cost:
    began = time.perf_counter()
    cpu, memory = _python(checkout, _TRAIN, "--shot", 1, "--rows", "ends", *flags)
    return Cost(time.perf_counter() - began, cpu, memory)


def _rows(measure: str, ours: Cost, theirs: Cost) -> Iterator[list[str]]:
    for name, a, b in zip((measure, "... in CPU time"), ours, theirs):
        yield [name, f"{a:.3g} s", f"{b:.3g} s", f"{b / a:.2f}×"]


def _test_files(options: Options, scratch: str) -> list[Path]:
    tests = [load_task(place, options)[0].test[:IMAGES] for place in locate(options)]
    files: list[Path] = []
    for sample in (sample for test in tests for sample in test):
        files.append(Path(scratch, f"{len(files)}.png"))
        sample.load().save(files[-1])
    return files


def compared(folder: Path, flags: list[str]) -> Iterator[list[str]]:
    """Time beside accuracy, for each run that `train.py --method a,b --out folder` made."""
    runs = sorted(pool.parent for pool in folder.resolve().glob(f"*/{store.POOL}"))
    if not runs:
        raise InputError(f"--runs {folder}: no comparison; none of its folders holds a run")
    options = Options(**parse(flags))
    yield ["Run", "FAP or F1", "Training", "An image, in CPU time"]
    with tempfile.TemporaryDirectory() as scratch:
        files = _test_files(options, scratch)
        for run in runs:
            if not (found := store.read_results(run)):
                raise InputError(f"{run / store.RESULTS}: missing or damaged; use --resume")
            image = Cost(*_python(HERE, _PREDICT, options.device, run, *files))
            score = report.number(found.get("FAP", found.get("F1")))
            yield [run.name, score, f"{found['training_seconds']:.0f} s", f"{image.cpu:.2f} s"]


def against(other: Path, flags: list[str], own: list[str]) -> Iterator[list[str]]:
    """idpa+ from this checkout, which also gets its `own` flags, and from the other."""
    options, trained, predicted = Options(**parse(flags)), [], []
    with tempfile.TemporaryDirectory() as scratch:
        files = _test_files(options, scratch)
        for i, (checkout, more) in enumerate([(HERE, own), (other, [])]):
            run = Path(scratch, str(i))
            trained.append(_train(checkout, *flags, *more, "--method", "idpa+", "--out", run))
            predicted.append(Cost(*_python(checkout, _PREDICT, options.device, run, *files)))
    yield from _rows("A cold 1-shot run of idpa+, against the other checkout", *trained)
    ours, theirs = (cost.memory / 1e9 for cost in trained)
    yield ["... its peak memory", f"{ours:.2f} GB", f"{theirs:.2f} GB", f"{ours / theirs - 1:+.0%}"]
    yield from _rows("An image through its Predictor, against the other checkout", *predicted)


def repeated(flags: list[str]) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        flags = [*flags, "--cache", str(Path(scratch, "cache"))]
        first, second = (_train(HERE, *flags, "--out", Path(scratch, name)) for name in "ab")
        a, b = (_outcome(Path(scratch, name)) for name in "ab")
    yield from _rows("A 1-shot run of idpa again under --cache, against the first", second, first)
    yield ["... its weights and scores", "identical" if a == b else "different", "", ""]


def _outcome(run: Path) -> tuple[dict, list]:
    weights = {name: tensor.tolist() for name, tensor in load_file(run / store.POOL).items()}
    return weights, store.read_record(run)["scores"]
