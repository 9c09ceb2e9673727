"""Learn tasks one after another, and score them all. `learn_tasks` is the whole story.

    python train.py --tasks odinm13 --shot 1                       drawn phantoms
    python train.py --tasks scans/a,scans/b --out clinic           your own folders
    python train.py --tasks scans/c --out clinic --resume          one more, next month
    python train.py --tasks dr --method tore,linear --seed 0,5     a comparison

From Python:

    from train import fit
    results = fit(tasks="polyp,optic_disc", shot=1, method="idpa")  # or a class of your own
"""

if __name__ == "__main__":
    import support.startup  # noqa: F401  Ctrl-C during the slow imports below ends quietly

from typing import Any

import torch

from continual import learn_in_turn
from data import Task, seed_of
from support.backbones.cache import load_trunk
from support.clinic import calibration, operating
from support.command import one_line_errors
from support.options import from_keywords, parse
from support.run import commands, runs
from support.run.catalogue import METHODS
from support.run.commands import default_folder, parse_seeds, pool_stamp

__all__ = ["default_folder", "fit", "main", "parse_seeds", "pool_stamp", "train"]


def learn_tasks(
    given: dict[str, Any], tasks: list[Task] | None = None, load_trunk: Any = load_trunk
) -> dict[str, Any]:
    """One run. A comparison brings the tasks and the trunk that its runs share."""
    with runs.opened(given) as run:  # the run folder: new, or one to resume
        # 1. The tasks, each with its few labelled images and its test images (data.py)
        tasks = tasks or run.read_tasks()
        kind, method_class, options = run.configure(tasks)

        # 2. The frozen backbone (glip_mini.py or classifier.py), its lower blocks cached (trunk.py)
        trunk = load_trunk(kind, options, method_class.top_blocks(options))

        # 3. The method: iDPA or ToRe (methods.py), or a rival
        torch.manual_seed(seed_of(options.seed))  # for weights that all tasks share
        method = method_class(trunk.model, options)
        left = run.restore(method, trunk, tasks)

        # 4. The loop (continual.py). Each row holds the score of every task so far.
        for row in learn_in_turn(method, left, trunk):
            run.save(row, operating.from_shots(run))  # with a threshold for predict.py

        # 5. The summary and the figures
        calibration.if_asked(run)
        return run.finish()


def fit(**options: Any) -> dict[str, Any]:
    """The command, from Python: any flag by keyword. Returns what results.json holds."""
    return learn_tasks(commands.one_run(from_keywords(options)))


def train(argv: list[str] | None = None) -> None:
    given = parse(argv, epilog=f"methods: {', '.join(METHODS)}")
    print(commands.carry_out(given, learn_tasks))


def main(argv: list[str] | None = None) -> None:
    with one_line_errors():
        train(argv)


if __name__ == "__main__":
    main()
