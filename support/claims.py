"""Put the papers' claims to trial: run what is missing, and print the verdicts.

    python -m support.claims                       the three demonstrations, on phantoms
    python -m support.claims table4 --data DIR     all that are named table4/...

A claim is a comparison, as `train.py --method a,b` makes one. Every arm first gets the same search
for its rate, on other seeds and images. A seed gives all arms the same shots and views, so their
scores are paired by task and seed, and the interval is Student's over the pairs' differences.
"""

if __name__ == "__main__":
    import support.startup  # noqa: F401  Ctrl-C during the slow imports below ends quietly

import json
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from scipy import stats

from baselines.sam import SAM, SAMWithMemory
from continual import Method, Row, learn_in_turn
from data import InputError, Task
from support import files
from support.command import Parser, one_line_errors
from support.options import Given, Options, arms, choose_method, parse
from support.phantoms import spots
from support.run import compare, store
from support.run.report import markdown
from support.run.store import Record
from support.run.tasks import load_tasks
from trunk import Trunk

LADDER = [float(f"{digit}e{power}") for power in range(-6, 2) for digit in (1, 3)]
FURTHER = 3  # rungs by which a search goes on while its best rate lies at an end
SEARCH_SEEDS = (1000, 1001)  # no verdict rests on these
REFERENCES = {"SAM": SAM, "SAMWithMemory": SAMWithMemory}  # arms that train.py does not have


class Trial(NamedTuple):
    flags: str  # train.py's
    seeds: Sequence[int] = range(1, 7)
    search: str = "--eval-split unused --max-test 10 --seed 1000"  # what differs in the search
    problem: Callable[[int], list[Task]] | None = None  # drawn from the seed, in place of --tasks


class Claim(NamedTuple):
    says: str
    trial: Trial
    arms: list[str]  # entries of --method: the one that should lead, and then its controls
    measure: str = "score"  # AP or macro-F1 at the end; or "kept", that less the score at first


def built(problem: Callable[[int], list[Task]], flags: str, first_seed: int = 1) -> Trial:
    """A problem that is built for one idea. Every seed draws new tasks, and is one pair."""
    flags = f"--backbone tiny --vocabulary routed {flags}"
    return Trial(flags, range(first_seed, first_seed + 18), "--seed 1000,1001", problem)


# λ starts at 0, so under DPA a single step could teach CCPKI nothing. This is Table 4's IPG row.
LOOKALIKES = built(spots.lookalikes, "--dpa off --min-views 1 --views-per-image 1 --epochs 1")
CROWDS = built(spots.crowds, "--size 192 --sites v")
SPECKS = built(spots.specks, "--size 192 --views-per-image 1", first_seed=21)
THREE = "--tasks polyp,brain_tumor,blood_cells --shot 1 --max-test 20"
OWN_NAMES, ALL_NAMES = Trial(f"{THREE} --vocabulary routed"), Trial(f"{THREE} --vocabulary seen")
NINE_SEEDS = ALL_NAMES._replace(seeds=range(1, 10))  # the last task has no time to be forgotten
FUNDUS = Trial("--tasks dr --vocabulary routed", search="--eval-split unused --seed 1000")
NO_IPG, NOISE, RANDOM = "idpa:ipg=off", "idpa:context=noise", "tore:gate=random"
PROMPTING = ["l2p", "dualprompt", "s-prompts", "coda", "diki", "norga"]

CLAIMS = {
    "ipg": Claim("IPG turns one image into a prompt", LOOKALIKES, ["idpa", NO_IPG, NOISE]),
    "dpa": Claim("DPA keeps prompts from drowning", CROWDS, [NO_IPG, "naive"]),
    "recursion": Claim("The gate finds a rare lesion", SPECKS, ["tore", "lora", RANDOM]),
    "table4/ipg-1-shot": Claim("IPG helps", OWN_NAMES, ["idpa", NO_IPG, NOISE]),
    "table4/dpa-1-shot": Claim("DPA helps", OWN_NAMES, ["idpa", "idpa:dpa=off"]),
    "table4/both-1-shot": Claim("Both beat plain prompts", OWN_NAMES, ["idpa", "naive"]),
    "table5": Claim("Φf is the best site", OWN_NAMES, ["idpa", "idpa:sites=v", "idpa:sites=t"]),
    "rivals/1-shot": Claim("iDPA leads the prompt methods", ALL_NAMES, ["idpa", *PROMPTING]),
    "rivals/forgetting": Claim("iDPA forgets less", NINE_SEEDS, ["idpa", "sequential"], "kept"),
    "tore6/recursion": Claim("Recursion adds to LoRA", FUNDUS, ["tore", "lora"]),
    "tore6/gate": Claim("The gate beats a random one", FUNDUS, ["tore", RANDOM]),
    "sam": Claim("iDPA beats SAM 2.1", OWN_NAMES, ["idpa", *REFERENCES]),  # hours: only if named
}


def trained(
    given: Given, tasks: list[Task], load_trunk: Any, told: bool
) -> tuple[Method, Trunk, Record]:
    """A run of which only the scores are kept. One that is `told` the task is a bound."""
    method_class, options = choose_method(given, tasks[0].kind)
    trunk = load_trunk(tasks[0].kind, options, method_class.top_blocks(options))
    method = method_class(trunk.model, options)
    method.bound = "told" if told else method.bound
    rows = list(learn_in_turn(method, tasks, trunk))

    def cell(row: Row, i: int) -> float:
        return row.scores[i]["AP" if tasks[i].kind == "detection" else "F1"]

    score = {tasks[i].name: cell(rows[-1], i) for i in rows[-1].scores}
    earlier = [i for i in rows[-1].scores if i < len(tasks) - 1]
    kept = {tasks[i].name: cell(rows[-1], i) - cell(rows[i], i) for i in earlier}
    about = {"tasks": [task.name for task in tasks], "source": tasks[0].source, "lr": options.lr}
    return method, trunk, about | {"bound": bool(method.bound), "score": score, "kept": kept}


def run(trial: Trial, given: Given, entries: Sequence[str], out: Path) -> dict[str, list[Record]]:
    def learn(options: Given, tasks: list[Task], load_trunk: Any) -> Record:
        # A built problem's tasks look alike on purpose, so no router could tell them apart.
        found = trained(options, tasks, load_trunk, told=bool(trial.problem))[2]
        files.write(Path(options["out"], store.RESULTS), json.dumps(found).encode())
        print(f"{Path(options['out']).name}: {mean([found]):.2f}", flush=True)
        return found

    each = [arms(given | {"method": REFERENCES.get(entry, entry)}).items() for entry in entries]
    changes = dict(pair for seed in zip(*each) for pair in seed)  # a seed's arms share their views
    return compare.run_all(given, changes, out, learn, partial(tasks_of, trial))


def tasks_of(trial: Trial, given: Given) -> list[Task]:
    return trial.problem(given["seed"]) if trial.problem else load_tasks(given)


def settings(trial: Trial, chosen: Given) -> Given:
    given = parse(f"{trial.flags} --rows ends --seed {','.join(map(str, trial.seeds))}".split())
    part = Path(chosen.get("data", ""), "cls" if given.get("tasks") == "dr" else "det")
    return given | chosen | ({"data": str(part)} if "data" in chosen and part.is_dir() else {})


def mean(runs: list[Record]) -> float:
    return statistics.mean(score for each in runs for score in each["score"].values())


def tuned(trial: Trial, given: Given, entries: list[str], out: Path) -> list[str]:
    """The entries, each with its best of three rates, or of more if the best lies at an end."""
    given = given | parse(trial.search.split())
    kind, best = tasks_of(trial, given | {"seed": SEARCH_SEEDS[0]})[0].kind, {}
    for entry in (entry for entry in entries if entry not in REFERENCES):
        own, *_ = arms(given | {"method": entry}).values()
        rate = choose_method(given | own, kind)[1].lr
        best[entry] = min(range(len(LADDER)), key=lambda rung: abs(LADDER[rung] - rate))
    tried: dict[str, dict[int, float]] = {entry: {} for entry in best}
    for _ in range(1 + FURTHER):
        near = [(e, r) for e in best for r in range(len(LADDER)) if abs(r - best[e]) <= 1]
        if due := {f"{e}:lr={LADDER[r]:g}": (e, r) for e, r in near if r not in tried[e]}:
            for name, runs in run(trial, given, list(due), out).items():
                entry, rung = due[name]
                tried[entry][rung] = mean(runs)
        # Rates that are too low to change an answer tie, so a tie goes to the higher rate.
        best = {entry: max(zip(by.values(), by))[1] for entry, by in tried.items()}
    return [f"{e}:lr={LADDER[best[e]]:g}" if e in best else e for e in entries]


def paired(gaps: list[float]) -> dict[str, Any]:
    gain, count = statistics.mean(gaps), len(gaps)
    if count == 1:
        return {"gain": gain, "low": None, "high": None, "verdict": "one pair", "pairs": 1}
    half = float(stats.t.ppf(0.975, count - 1) * stats.sem(gaps))
    verdict = "held" if gain > half else "reversed" if gain < -half else "no gain"
    return dict(gain=gain, low=gain - half, high=gain + half, verdict=verdict, pairs=count)


def judge(claim: Claim, found: dict[str, list[Record]]) -> dict[str, Any]:
    """The gain over the strongest control. A claim holds only if it holds against every control."""
    (_, ours), *controls = found.items()
    against = {}
    for entry, theirs in controls:
        seeds = [(a[claim.measure], b[claim.measure]) for a, b in zip(ours, theirs, strict=True)]
        gaps = [[a[task] - b[task] for task in a] for a, b in seeds]
        # A built problem is drawn whole from its seed, so it counts as one task.
        pairs = map(statistics.mean, gaps) if claim.trial.problem else sum(gaps, [])
        against[entry] = paired(list(pairs))
    strongest = min(against, key=lambda entry: against[entry]["gain"])
    result = against[strongest] | {"control": strongest, "against": against}
    if result["verdict"] == "held" and any(each["verdict"] != "held" for each in against.values()):
        result["verdict"] = "no gain"
    scores = {entry: mean(runs) for entry, runs in found.items()}
    return result | {"source": ours[0]["source"], "bound": ours[0]["bound"], "scores": scores}


def tables(verdicts: dict[str, dict[str, Any]]) -> str:
    scores = [["Name", "Arm, at its best rate", "FAP or macro-F1"]]
    rows = [["Name", "Claim", "Data", "Pairs", "Strongest control", "Gain (95%)", "Verdict"]]
    for name, v in verdicts.items():
        bound = " (bound)" * v["bound"]
        scores += [[name, entry + bound, f"{score:.2f}"] for entry, score in v["scores"].items()]
        interval = f" ({v['low']:+.1f} to {v['high']:+.1f})" if v["pairs"] > 1 else ""
        about = [name, CLAIMS[name].says, v["source"] + bound, str(v["pairs"]), v["control"]]
        rows.append([*about, f"{v['gain']:+.1f}{interval}", v["verdict"]])
    return f"\n{markdown(scores)}\n\n{markdown(rows)}"


def named(names: list[str], real: bool) -> dict[str, Claim]:
    groups = dict.fromkeys(name.split("/")[0] for name in CLAIMS)
    if unknown := set(names) - {*CLAIMS, *groups}:
        raise InputError(f"no claim is named {min(unknown)!r}; choose from {', '.join(groups)}")
    names = names or [n for n, c in CLAIMS.items() if c.trial.problem or (real and n != "sam")]
    return {n: claim for n, claim in CLAIMS.items() if {n, n.split("/")[0]} & set(names)}


def main(argv: list[str] | None = None) -> None:
    with one_line_errors():
        parser = Parser(prog="python -m support.claims", description=__doc__.splitlines()[0])
        add = parser.add_argument
        add("names", nargs="*", metavar="NAME", help=", ".join(CLAIMS))
        add("--seed", metavar="A,B", help="in place of each claim's own seeds")
        add("--json", metavar="FILE", type=Path, help="each name's gain, low, high and verdict")
        add("--out", default="runs/claims", type=Path, help="for the scores [runs/claims]")
        parser.add_options(Options, ["data", "device", "precision", "cache"])
        chosen = {k: v for k, v in vars(parser.parse_intermixed_args(argv)).items() if v}
        claims = named(chosen.pop("names", []), real="data" in chosen)
        file, out, verdicts = chosen.pop("json", None), chosen.pop("out"), {}
        if {seed for _, seed in arms(chosen)} & set(SEARCH_SEEDS):
            raise InputError("--seed: rates are chosen on {} and {}".format(*SEARCH_SEEDS))
        if file:
            files.check_replaceable(file)
        for trial in {claim.trial for claim in claims.values()}:  # missing data are named now
            tasks_of(trial, settings(trial, chosen) | {"seed": 0, "out": str(out)})
        with store.locked(out):
            for name, claim in claims.items():
                print(f"{name}: {claim.says}")
                given = settings(claim.trial, chosen) | {"out": str(out)}
                entries = tuned(claim.trial, given, claim.arms, out)
                verdicts[name] = judge(claim, run(claim.trial, given, entries, out))
                if file:
                    files.write(file, json.dumps(verdicts, indent=1).encode())
        print(tables(verdicts))


if __name__ == "__main__":
    main()
