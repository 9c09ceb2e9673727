"""Run a trained pool on new images. It needs only the run folder, and is not told their task.

    python predict.py RUN IMAGE_OR_FOLDER... [--json FILE] [--csv FILE] [--draw DIR]

From Python:

    from predict import Predictor
    rows = Predictor("runs/clinic")("scan.png")  # dicts of file, task, label, score, box
"""

if __name__ == "__main__":
    import support.startup  # noqa: F401  Ctrl-C during the slow imports below ends quietly

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from continual import Answer, answer
from data import InputError, Sample
from support.backbones.cache import Trunk
from support.backbones.weights import load_backbone
from support.command import Parser, one_line_errors, warn
from support.options import SHARE
from support.readers.images import find_images, open_image
from support.run import plots, report, runs, scoring, store
from support.run.catalogue import Choice, stored_method
from support.run.outputs import free_name, row_writer

Row = dict[str, Any]


class Predictor:
    def __init__(
        self,
        run: str | Path,
        *,
        device: str = "auto",
        precision: str = "auto",
        weights: str | None = None,
        method: Choice | None = None,
    ) -> None:
        record = store.read_record(Path(run))
        given = store.settings(record) | {"device": device, "precision": precision}
        given["method"] = stored_method(Path(run), record, method)
        given |= {"weights": weights} if weights else {}
        method_class, options = runs.configure(given, record["kind"])
        model = load_backbone(record["kind"], options, method_class.top_blocks(options))
        self._method = method_class(model, options)
        store.load_pool(Path(run), self._method, record)
        self.tasks = [task.name for task in self._method.tasks]
        self.source = self._method.tasks[0].source  # "real" or "phantom"

    def __call__(
        self,
        file: str | Path,
        *,
        task: str | None = None,
        threshold: float | None = None,
        draw: str | Path | None = None,
    ) -> list[Row]:
        """One image's rows, best first. `task` is a name or "all"; `draw` is a folder."""
        image = open_image(Path(file))
        sample = Sample(str(file), "", lambda: image, image.size, ())
        trunk, rows = Trunk(self._method.model), []
        for route in self.routes(task):
            (found,) = answer(self._method, [sample], trunk, route)
            if route is None and not self._method.is_familiar(found.similarity):
                warn(f"{file} resembles no learned task; its results are likely to be wrong")
            own = self._rows(sample, found, threshold, everything=route is None)
            rows += own
            if draw and found.prediction.boxes is None:
                self._draw_depth(free_name(Path(draw), file), sample, found, own)
        rows.sort(key=lambda row: -row["score"])
        if draw and found.prediction.boxes is not None:
            marks = [(row["box"], row["label"], row["score"]) for row in rows]
            plots.detections(free_name(Path(draw), file), image, marks, self._note())
        return rows

    def routes(self, task: str | None) -> list[int | None]:
        """The experts that `task` asks for. None leaves the choice to the router."""
        if task in self.tasks:
            return [self.tasks.index(task)]
        if task == "all":
            return list(range(len(self.tasks)))
        if task is None and not self._method.told_task:
            return [None]
        cause = f"no task is named {task!r}" if task else "this method must be told the task"
        raise InputError(f"--task: {cause}; choose from all, {', '.join(self.tasks)}")

    def _rows(
        self, sample: Sample, found: Answer, threshold: float | None, everything: bool
    ) -> list[Row]:
        tasks, prediction = self._method.tasks, found.prediction
        if prediction.boxes is None and threshold is None:
            prediction = scoring.decided(prediction, tasks[found.task].multilabel)
        else:
            prediction = scoring.shown(prediction, threshold)
        rows = []
        for i, label in enumerate(prediction.labels.tolist()):
            name = prediction.names[label]  # under --vocabulary seen it may be another task's
            owner = next(task for task in [tasks[found.task], *tasks] if name in task.names)
            row = {"file": sample.name, "task": owner.name}
            row |= {"label": owner.classes[owner.names.index(name)]}
            rows.append(row | {"score": float(prediction.scores[i])})
        if prediction.boxes is not None:
            boxes = scoring.pixel_boxes(prediction, sample).round(2).tolist()
            rows = [row | {"box": box} for row, box in zip(rows, boxes)]
        return [row for row in rows if everything or row["task"] == self.tasks[found.task]]

    def _draw_depth(self, path: Path, sample: Sample, found: Answer, rows: list[Row]) -> None:
        title = f"{self.tasks[found.task]}: {', '.join(row['label'] for row in rows[:3])}"
        if found.prediction.trace is None:
            plots.detections(path, sample.load(), [], f"{title}; {self._note()}")
        else:
            maps = report.depth_maps(found.prediction)
            plots.depth(path, [(title, sample.load(), *maps)], self._note())

    def _note(self) -> str:
        return f"trained on {self.source} data; not a medical device"


def _parser() -> Parser:
    parser = Parser(description="Run a trained pool on new images.", allow_abbrev=False)
    add = parser.add_argument
    add("run", help="a folder that train.py wrote")
    add("images", nargs="+", type=Path, help="image files, or folders of them")
    add("--json", type=Path, metavar="FILE", help="write a list of {file, task, label, score, box}")
    add("--csv", type=Path, metavar="FILE", help="write the same as a table")
    add("--draw", type=Path, metavar="DIR", help="save each image with its boxes, or its depth")
    add("--threshold", type=SHARE, help="lowest score kept (default: those near the image's best)")
    add("--task", help="use this task's expert in place of the router's choice, or all")
    add("--device", default="auto", choices=["auto", "cpu", "cuda"])
    add("--precision", default="auto", choices=["auto", "fp32", "bf16"])
    add("--weights", help="where the run's backbone weights are now, if they have moved")
    add("--method", metavar="FILE.py", help="the run's method, if it is your own")
    return parser


def _files(paths: list[Path], draw: Path | None) -> Iterator[Path]:
    """A folder of drawings inside a folder that is being read is passed over."""
    for path in paths:
        skip = draw.resolve() if draw and path.resolve() in draw.resolve().parents else None
        yield from (file for file in find_images(path) if skip not in file.resolve().parents)


def main(argv: list[str] | None = None) -> None:
    with one_line_errors():
        args = _parser().parse_args(argv)
        if args.json and args.csv and args.json.resolve() == args.csv.resolve():
            raise InputError(f"{args.json}: --json and --csv need a file each")
        for path in args.images:
            if next(_files([path], args.draw), None) is None:
                raise InputError(f"{path}: no images in this folder")
        predictor = Predictor(
            args.run,
            device=args.device,
            precision=args.precision,
            weights=args.weights,
            method=args.method,
        )
        predictor.routes(args.task)  # a wrong name is one error, not one per image
        if predictor.source == "phantom":
            warn(f"{args.run} was trained on drawn phantoms, not on real images")
        skipped = 0
        with row_writer(args.json, args.csv) as write:
            for file in _files(args.images, args.draw):
                try:
                    rows = predictor(file, task=args.task, threshold=args.threshold, draw=args.draw)
                except InputError as error:
                    warn(f"skipped {error}")
                    skipped += 1
                    continue
                write(rows)
                best = [f"{row['task']}: {row['label']} {row['score']:.2f}" for row in rows[:3]]
                more = f", and {len(rows) - 3} more" if len(rows) > 3 else ""
                print(f"{file}  {', '.join(best) or 'nothing found'}{more}")
        if skipped:
            raise InputError(f"{skipped} unreadable image{'s' * (skipped > 1)} skipped")


if __name__ == "__main__":
    main()
