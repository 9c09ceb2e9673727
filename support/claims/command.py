"""Put the papers' claims to trial: run what is missing, and print the verdicts.

    python -m support.claims                       the offline ones, on phantoms
    python -m support.claims ipg dpa recursion     the three demonstrations
    python -m support.claims table4 --data DIR     all that are named table4/...

Finished runs are kept, so a stopped command goes on where it was.
"""

import json
import sys
from pathlib import Path
from typing import Any

from data import InputError
from support import files
from support.claims import costs
from support.claims.register import CLAIMS
from support.claims.trials import SEARCH_SEED, Cell, Ledger, Scores, Trial, prepared
from support.claims.verdicts import Claim, judge, trial_table, verdict_table
from support.command import Parser, one_line_errors
from support.options import DEVICES
from support.run.commands import parse_seeds

FOLDER = "runs/claims"


def chosen(names: list[str], real: bool) -> list[str]:
    known = [*CLAIMS, *costs.TABLES]
    found = {n: [k for k in known if n in (k, k.split("/")[0])] for n in names}
    if unknown := [name for name in found if not found[name]]:
        groups = ", ".join(dict.fromkeys(name.split("/")[0] for name in known))
        raise InputError(f"no claim is named {unknown[0]!r}; choose from {groups}")
    offline = [name for name in CLAIMS if CLAIMS[name].trial.offline]
    return list(dict.fromkeys(sum(found.values(), []))) or (known if real else offline)


def tried(claim: Claim, ledger: Ledger, seeds: list[int]) -> dict[str, list[Scores]]:
    """The search comes first, on seeds and images of its own."""
    entries = ledger.tuned(claim.trial, claim.arms)
    found = ledger.run(claim.trial, entries, seeds or claim.trial.seeds)
    return dict(zip(claim.arms, found.values()))


def _parser() -> Parser:
    parser = Parser(prog="python -m support.claims", description=__doc__.splitlines()[0])
    groups = ", ".join(dict.fromkeys(name.split("/")[0] for name in [*CLAIMS, *costs.TABLES]))
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"{groups} (default: all, or the offline ones)")
    add("--data", metavar="DIR", help="real tasks, in DIR or in DIR/det and DIR/cls")
    add("--seed", default="", metavar="A,B", help="in place of each claim's own seeds")
    add("--json", metavar="FILE", type=Path, help="each name's gain, low, high and verdict")
    add("--out", default=FOLDER, type=Path, help=f"where runs are kept (default: {FOLDER})")
    add("--cache", metavar="DIR", help="as for train.py")
    add("--device", default="auto", choices=DEVICES)
    return parser


def main(argv: list[str] | None = None) -> None:
    with one_line_errors():
        args = _parser().parse_intermixed_args(argv)
        names, seeds = chosen(args.names, bool(args.data)), parse_seeds(args.seed)
        if SEARCH_SEED in seeds or SEARCH_SEED + 1 in seeds:
            raise InputError(f"--seed: rates are chosen on {SEARCH_SEED} and {SEARCH_SEED + 1}")
        if args.data and not Path(args.data).expanduser().is_dir():
            raise InputError(f"{args.data}: no such folder (--data)")
        if args.json and (args.json.suffix != ".json" or args.json.is_dir()):
            raise InputError(f"{args.json}: --json needs the name of a .json file")
        machine = {name: getattr(args, name) for name in ("data", "cache", "device")}
        ledger, verdicts = Ledger(args.out, machine), dict[str, dict[str, Any]]()
        for trial in {CLAIMS[name].trial: None for name in names if name in CLAIMS}:
            if not trial.offline:  # missing data are named now, and not hours later
                prepared(Cell(trial, "sequential", SEARCH_SEED, ledger.machine))
        trials: dict[Trial, dict[str, list[Scores]]] = {}
        for name in filter(CLAIMS.__contains__, names):
            print(f"{name}: {CLAIMS[name].says}", file=sys.stderr)
            found = tried(CLAIMS[name], ledger, seeds)
            trials.setdefault(CLAIMS[name].trial, {}).update(found)
            verdicts[name] = judge(CLAIMS[name], found)
            if args.json:
                files.write(args.json, json.dumps(verdicts, indent=1).encode())
        tables = [trial_table(trial, found) for trial, found in trials.items()]
        tables += [costs.table(name, args.device) for name in names if name in costs.TABLES]
        print("\n\n".join(tables + [verdict_table(CLAIMS, verdicts)] * bool(verdicts)))
