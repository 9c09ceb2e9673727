"""Every claim that is put to trial: its setting, its arms and its seeds.

The real trials are cut down to what two cores can run: a few of the 13 tasks, at 384 px. A trial
with no search gives each method its default rate, which came from the same search at 1-shot.
"""


from support.claims.verdicts import Claim

FIVE = (1, 2, 3, 4, 5)
UNUSED = "--eval-split unused --max-test 12"
FOUR = "--tasks polyp,optic_disc,brain_tumor,blood_cells --size 384"
SIX = "--tasks polyp,optic_disc,brain_tumor,blood_cells,kidney_ct,breast_ultrasound --size 384"

CLAIMS: dict[str, Claim] = {}
