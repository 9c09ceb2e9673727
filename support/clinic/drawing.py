"""predict.py --draw: an image with what was said of it."""

from pathlib import Path

from support.clinic.answering import Result
from support.files import staged
from support.run import plots, report
from support.run.outputs import check_folder, free_name


def stem_of(result: Result) -> str:
    """What to name a file after: the input, and the slice."""
    scan, number, _ = result.item
    stem = Path(scan.path.name.removesuffix(".gz"))
    stem = Path(stem.stem if stem.suffix[1:].isalnum() and not stem.suffix[1:].isdigit() else stem)
    return f"{stem}{'' if number is None else f'-slice{number:03}'}"


def draw(folder: Path, result: Result, depth: bool) -> None:
    """Of a volume, only the slices with a finding are drawn."""
    said, rows = result.said[0], result.rows
    if result.item.number is not None and not rows:
        return
    check_folder("--draw", folder)
    note = f"trained on {said.task.source} data; not a medical device"
    if result.unfamiliar:
        note = f"UNFAMILIAR IMAGE: it resembles no learned task, so do not rely on this; {note}"
    verdict = ", ".join(f"{row['label']} ({row['score']:.0%})" for row in rows[:3])
    verdict = f"{said.task.name}: {verdict or 'nothing found'}"
    image, marks = said.sample.load(), []
    with staged(free_name(folder, stem_of(result))) as path:
        if depth and said.prediction.trace is not None:
            maps = report.depth_maps(said.prediction)
            plots.depth(path, [(verdict, image, *maps)], f"depth is no map of lesions; {note}")
            return
        if rows and said.prediction.boxes is not None:
            marks = [(row["box"], row["label"], row["score"]) for row in rows]
        plots.detections(path, image, marks, note if marks else f"{verdict}; {note}")
