"""From the arms' scores to a verdict, and the tables that show both.

Arms are paired: a seed gives each the same tasks, shots and views. The interval is Student's, over
the seeds' differences, so it holds the noise of the shots and of training. The tasks, and on real
data the test images, are taken as given.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from support.claims.trials import Scores, Trial
from support.run.report import markdown, number

COLUMNS = {  # of a trial's table, where an arm has them
    "FFP": "FFP",
    "ACC": "ACC",
    "Forgetting": "Forgetting",
    "share_v": "Share in Φv, %",
    "share_t2v": "Share beside the names, %",
    "share_v2t": "Share beside the patches, %",
    "depth_on_lesions": "Depth on lesions",
    "depth_off_lesions": "Elsewhere",
}


@dataclass(frozen=True)
class Claim:
    says: str
    trial: Trial
    idea: str  # the arm that should lead
    controls: Sequence[str]
    beside: Sequence[str] = ()  # arms that are shown and not judged, such as bounds
    measure: str = "score"  # FAP or macro-F1; "FFP" and "Forgetting" are better when lower

    @property
    def arms(self) -> list[str]:
        return [self.idea, *self.controls, *self.beside]


def student(df: int) -> float:
    """The t within ± which 95% of Student's distribution lies.

    With t = √df tan θ, the density of θ is proportional to cos θ to the power df - 1.
    """
    theta = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((theta[1:] + theta[:-1]) / 2) ** (df - 1))
    return math.sqrt(df) * math.tan(np.interp(0.95, mass / mass[-1], theta[1:]))


def paired(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, Any]:
    gaps = [a - b for a, b in zip(ours, theirs, strict=True)]
    gain = statistics.mean(gaps)
    if len(gaps) == 1:
        return {"gain": gain, "low": None, "high": None, "verdict": "one seed"}
    half = student(len(gaps) - 1) * statistics.stdev(gaps) / math.sqrt(len(gaps))
    verdict = "held" if gain > half else "reversed" if gain < -half else "within noise"
    return {"gain": gain, "low": gain - half, "high": gain + half, "verdict": verdict}


def judge(claim: Claim, found: dict[str, list[Scores]]) -> dict[str, Any]:
    """The gain over the strongest control. A claim holds only if it holds against every control."""
    sign = 1 if claim.measure == "score" else -1
    ours = [sign * run[claim.measure] for run in found[claim.idea]]
    against = {
        arm: paired(ours, [sign * run[claim.measure] for run in found[arm]])
        for arm in claim.controls
    }
    strongest = min(against, key=lambda arm: against[arm]["gain"])
    result = against[strongest] | {"control": strongest, "against": against}
    if result["verdict"] == "held" and any(each["verdict"] != "held" for each in against.values()):
        result["verdict"] = "within noise"
    return result | {"seeds": len(ours), "source": found[claim.idea][0]["source"]}


def verdict_table(claims: dict[str, Claim], verdicts: dict[str, dict[str, Any]]) -> str:
    rows = [["Name", "Claim", "Data", "Seeds", "Strongest control", "Gain (95%)", "Verdict"]]
    for name, v in verdicts.items():
        gain = f"{v['gain']:+.1f}"
        gain += "" if v["low"] is None else f" ({v['low']:+.1f} to {v['high']:+.1f})"
        about = [name, claims[name].says, v["source"], str(v["seeds"])]
        rows.append([*about, v["control"], gain, v["verdict"]])
    return markdown(rows)


def trial_table(trial: Trial, found: dict[str, list[Scores]]) -> str:
    """Each arm's rate and mean scores. ± is the deviation over seeds."""
    first = next(iter(found.values()))[0]
    had = [key for key in COLUMNS if any(each[0].get(key) is not None for each in found.values())]
    had = [key for key in had if not (trial.problem and key == "FFP")]  # told its task, it is 0
    title = f"{'FAP' if 'FAP' in first else 'Macro-F1'}, {first['source']} data"
    rows = [["Arm", "Rate", title, *map(COLUMNS.__getitem__, had)]]
    for arm, each in found.items():
        scores = [run["score"] for run in each]
        spread = f" ± {statistics.stdev(scores):.2f}" if len(scores) > 1 else ""
        means = [
            statistics.mean(run[key] for run in each) if each[0].get(key) is not None else None
            for key in had
        ]
        rate = f"{each[0]['lr']:g}" if each[0]["parameters"] else "-"
        rows.append([arm, rate, number(statistics.mean(scores)) + spread, *map(number, means)])
    return f"### {trial.title}\n\n`{trial.flags}`\n\n{markdown(rows)}"
