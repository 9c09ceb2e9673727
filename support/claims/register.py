"""Every claim that is put to trial: its setting, its arms and its seeds.

The real trials are cut down to what two cores can run: a few of the 13 tasks, on small images. A
trial with no search gives each method its default rate.
"""

from dataclasses import replace

from support.claims.trials import Trial
from support.claims.verdicts import Claim
from support.phantoms import spots

FIVE = (1, 2, 3, 4, 5)
CLAIMS: dict[str, Claim] = {}

# Three demonstrations, each on a problem that is built for its idea

NO_IPG, NO_DPA, NOISE = "idpa:ipg=off", "idpa:dpa=off", "idpa:context=noise"

# λ starts at 0, so under DPA a single step could teach CCPKI nothing. This is Table 4's IPG row.
flags = "--backbone tiny --dpa off --min-views 1 --views-per-image 1 --epochs 1"
trial = Trial("Lookalikes: 120 tasks, one step each", flags, FIVE, "", problem=spots.lookalikes)
says = "IPG turns one image into a prompt"
CLAIMS["ipg"] = Claim(says, trial, "idpa", [NO_IPG, NOISE], ["idpa:context=images"])

flags = "--backbone tiny --size 192 --sites v"
trial = Trial("Crowds: prompts among 144 patches", flags, FIVE, "", 2, spots.crowds)
CLAIMS["dpa"] = Claim("DPA keeps prompts from drowning", trial, NO_IPG, ["naive"])

flags = "--backbone tiny --size 192 --views-per-image 1"
trial = Trial("Specks: one patch of 144", flags, (21, 22, 23, 24, 25), "", 2, spots.specks)
RANDOM = "tore:gate=random"
CLAIMS["recursion"] = Claim("The gate finds a rare lesion", trial, "tore", ["lora", RANDOM])
says = "Ordinary tokens gain from recurring"  # at a rate of 0, only the top hundredth recurs
CLAIMS["quota"] = Claim(says, trial, "tore", ["tore:rate=0"])
says = "Starting on unusual tokens helps"
CLAIMS["start"] = Claim(says, trial, "tore", ["tore:gate=blank"])
flags = f"{flags} --epochs 10 --batch 8"
trial = Trial("Specks, for ten epochs", flags, (11, 12, 13, 14, 15), "", 2, spots.specks)
CLAIMS["longer"] = Claim("The gate still leads after ten epochs", trial, "tore", ["lora", RANDOM])

# iDPA on real images

SMALL = "--size 256 --corner on --epochs 2 --max-test 20"
TWO = f"--tasks polyp,brain_tumor {SMALL}"
THREE = f"--tasks polyp,brain_tumor,blood_cells {SMALL}"
UNUSED = "--eval-split unused --max-test 10"
ON_ONE_SHOT = f"--shot 1 --epochs 2 --views-per-image 4 {UNUSED}"  # one search serves all shots
TEN_SHOT = "--shot 10 --views-per-image 2 --epochs 3"

for name, flags, seeds in [
    ("1-shot", "--shot 1", FIVE),
    ("10-shot", TEN_SHOT, (1,)),
    ("full", "--views-per-image 1", (1,)),
]:
    trial = Trial(f"iDPA's Table 4, {name}", f"{THREE} {flags}", seeds, ON_ONE_SHOT)
    without = [NO_IPG, NOISE] if seeds == FIVE else [NO_IPG]
    CLAIMS[f"table4/ipg-{name}"] = Claim("IPG helps", trial, "idpa", without)
    CLAIMS[f"table4/dpa-{name}"] = Claim("DPA helps", trial, "idpa", [NO_DPA])
    CLAIMS[f"table4/both-{name}"] = Claim("Both beat plain prompts", trial, "idpa", ["naive"])

for steps, flags, seeds, search in [  # Table 4 at 1-shot has 24
    (5, "--epochs 5 --min-views 1 --views-per-image 1", FIVE, UNUSED),
    (72, "--epochs 6", FIVE[:1], ON_ONE_SHOT),
]:
    trial = Trial(f"1-shot, {steps} steps", f"{THREE} --shot 1 {flags}", seeds, search)
    CLAIMS[f"steps/{steps}"] = Claim(f"iDPA leads after {steps} steps", trial, "idpa", ["naive"])

for side in (384, 768):
    flags = f"--tasks polyp,brain_tumor --size {side} --corner on --max-test 10 --shot 1 --epochs 1"
    trial = Trial(f"Prompts among {(side // 32) ** 2} patches", f"{flags} --sites v")
    CLAIMS[f"tokens/{side}"] = Claim("DPA beats PA in Φv", trial, NO_IPG, ["naive"])

for count in (1, 16, 256):
    flags = "--backbone tiny --tasks optic_disc,brain_tumor --shot 5 --epochs 2 --max-test 10"
    trial = Trial(f"Prompts beside {count} names", flags, FIVE[:3], caption=count)
    CLAIMS[f"captions/{count}"] = Claim("DPA beats PA in X-Attn", trial, NO_IPG, ["naive"])

TUNED = "idpa:lr=0.03"  # from the search that gave each rival its default rate
PROMPTING = ["l2p", "dualprompt", "s-prompts", "coda", "diki", "norga"]
trial = Trial("iDPA's Table 2, 1-shot", f"{THREE} --shot 1 --vocabulary seen")
others = ["zero-shot", "gates", "naive", "wise-ft", "ewc", "lwf", "zira", "joint", "single"]
CLAIMS["rivals/1-shot"] = Claim("iDPA leads the prompt methods", trial, TUNED, PROMPTING, others)
CLAIMS["rivals/replay"] = Claim("iDPA beats replay", trial, TUNED, ["er"])
CLAIMS["rivals/forgetting"] = Claim("iDPA forgets less", trial, TUNED, ["sequential"], (), "FFP")
trial = Trial("iDPA's Table 2, 10-shot", f"{THREE} {TEN_SHOT} --vocabulary seen")
others = ["sequential", "zira", "dualprompt", "diki", "norga"]
CLAIMS["rivals/10-shot"] = Claim("iDPA leads its rivals", trial, TUNED, others)

trial = Trial("iDPA's Tables 5-7 and 10, and Figure 5", f"{TWO} --shot 1 --epochs 1 --max-test 12")
for name, says, option, values in [
    ("table5", "Φf is the best single site", "sites", "v t"),
    ("table6", "More layers help", "layers", "1 2"),
    ("table7", "γ = 1.3 is best", "gamma", "1 1.5"),
    ("table10", "Handing CCPKI on helps", "transfer", "off"),
    ("rank", "Full W_k and W_v beat rank 8", "projection-rank", "8"),
    ("figure5/context", "Instances are the best context", "context", "images other-layer noise"),
    ("figure5/scale", "One λ per channel is best", "scale", "scalar gate constant"),
    ("figure5/rate", "A rate of 0.1 is best", "lr", "0.01 1"),
    ("figure5/length", "Ten prompts are best", "prompt-length", "2 20"),
]:
    CLAIMS[name] = Claim(says, trial, "idpa", [f"idpa:{option}={v}" for v in values.split()])

trial = Trial("iDPA's Table 1, reference rows", f"{TWO} --shot 1 --max-test 3")
CLAIMS["sam"] = Claim(
    "iDPA beats SAM 2.1, with or without memory", trial, "idpa", ["sam", "sam-memory"]
)

# ToRe

FUNDUS = "--size 140 --shot 16 --views-per-image 1 --batch 2 --max-test 60"
trial = Trial("ToRe's Table 6", f"--tasks dr {FUNDUS}", FIVE)
CLAIMS["tore6/recursion"] = Claim("Recursion adds to LoRA", trial, "tore", ["lora"], ["linear"])
CLAIMS["tore6/gate"] = Claim("The gate beats a random one", trial, "tore", [RANDOM])

trial = replace(trial, title="ToRe's Tables 2, 6 and 7, on one seed", seeds=FIVE[:1])
for name, says, others in [
    ("tore6/selection", "Choosing tokens beats taking all", ["tore:gate=off"]),
    ("tore6/embedding", "Step embeddings help", ["tore:iteration-embedding=off"]),
    ("tore7", "Three steps are best", ["tore:max-depth=1", "tore:max-depth=5"]),
    ("tore2/leads", "ToRe leads its rivals", ["sequential", "lwf", "l2p"]),
]:
    CLAIMS[name] = Claim(says, trial, "tore", others)
says = "ToRe forgets less"
CLAIMS["tore2/forgetting"] = Claim(says, trial, "tore", ["sequential"], (), "Forgetting")

for name, tasks in [("tore4", "amd"), ("multilabel", "multilabel")]:
    trial = Trial(f"ToRe on {tasks}", f"--tasks {tasks} {FUNDUS}", FIVE[:1])
    CLAIMS[name] = Claim(f"ToRe leads on {tasks}", trial, "tore", ["linear", "lora", "sequential"])
