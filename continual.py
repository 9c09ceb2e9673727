"""Learning tasks one after another: the loop, the pool of experts, and routing (iDPA Eq. 5).

Only the current task's images are at hand. A method that shares weights between tasks overwrites
what it knew. A `Pool` instead gives each task a small expert, freezes it, and stores *keys* that
describe the task's images. A test image comes with no task id, so the router finds it an expert:

    s = argmax_i ⟨Φv(x), K_i⟩                                                        Eq. 5

While an expert scores only its own task's names, it cannot forget: all that a pool can lose is an
image sent to the wrong one. Under `--vocabulary seen`, later tasks' names compete with its own.
"""

import math
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from data import Answer, Batch, InputError, Prediction, Sample, Task, View, seed_of, training_views
from metrics import score
from options import Options
from transformer import Backbone, Classes, Hooks, Output
from trunk import Trunk

Groups = list[dict[str, Any]]  # the optimiser's: {"params": ...}, with "lr" where it differs
HEAD_LR = 3e-4  # a classifier's head starts as a fitted probe, and needs only nudging
FAMILIAR = 2.5  # radii from a key, within which most of a task's own images lie
MINOR = 0.003  # a direction with this share of a task's variance is half discounted


class Row(NamedTuple):
    """Where things stand after one more task. Tasks go by their number."""

    scores: dict[int, dict[str, Any]]
    answers: dict[int, list[Answer]]
    parameters: int = 0  # trained for the new task
    losses: Sequence[float] = ()  # per step
    seconds: float = 0.0  # of learning, without the trunk's share


def learn_in_turn(method: "Method", tasks: Sequence[Task], trunk: Trunk) -> Iterator[Row]:
    """The loop over tasks: learn one, then score every task so far."""
    stream, memo = [*method.tasks, *tasks], dict[Any, Any]()
    for task in tasks:
        losses: list[float] = []
        began = time.perf_counter() - trunk.seconds
        parameters = learn(method, task, trunk, stream, losses)
        seconds = time.perf_counter() - trunk.seconds - began
        row = score_all(method, trunk, memo, last=task is tasks[-1])
        yield row._replace(parameters=parameters, losses=losses, seconds=seconds)


def learn(
    method: "Method",
    task: Task,
    trunk: Trunk,
    stream: Sequence[Task] = (),
    losses: list[float] | None = None,
) -> int:
    """Learn one task, and return how many parameters were trained. `losses` gets each step's."""
    options = method.options
    seed = seed_of(options.seed, len(method.tasks))  # per task, so a resumed run is identical
    torch.manual_seed(seed)
    method.grow(task)
    method.to(trunk.model.device)

    own = training_views(task, options)
    batches = progress(trunk.batches(own), f"{task.name}: trunk", -(-len(own) // trunk.batch_size))
    queries = torch.cat([batch.query.clone() for batch in batches])
    if method.isolated or len(method.tasks) == 1:
        method.head(-1).start(trunk.batches(own))

    views = method.views(task, stream or [task], trunk)
    groups = method.begin(views, trunk)
    groups = [g | {"params": [p for p in g["params"] if p.requires_grad]} for g in groups]
    if any(group["params"] for group in groups):
        groups.append({"params": list(method.head(-1).parameters()), "lr": HEAD_LR})
        steps = descend(method, groups, views, trunk, random.Random(seed))
        if losses is not None:
            losses += steps
    method.end(views, trunk)
    queries = queries[: max(len(task.train), options.min_views)]  # unaugmented, if there are enough
    method.keys[-1].fit(queries, options.keys, options.directions)
    return sum(p.numel() for group in groups for p in group["params"])


def descend(
    method: "Method", groups: Groups, views: list[View], trunk: Trunk, rng: random.Random
) -> list[float]:
    """The one training loop: AdamW, with the rate cut tenfold after 60% of the steps."""
    options, name = method.options, method.tasks[-1].name
    steps = math.ceil(options.epochs * len(views) / options.batch)
    order = [
        view for _ in range(math.ceil(options.epochs)) for view in rng.sample(views, len(views))
    ]
    optimizer = torch.optim.AdamW(groups, options.lr, weight_decay=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [math.ceil(0.6 * steps)], 0.1)
    parameters = [p for group in groups for p in group["params"]]
    method.train()
    batches, losses = trunk.batches(order[: steps * options.batch], options.batch), []
    for batch in progress(batches, f"{name}: training", steps):
        loss = method.loss(batch, trunk)
        loss.backward()
        losses.append(loss.detach())
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    method.eval()
    if not nn.utils.get_total_norm(parameters).isfinite():
        raise InputError(f"{name}: training diverged at --lr {options.lr:g}; try a lower rate")
    return torch.stack(losses).tolist() if losses else []


def k_means(points: Tensor, k: int) -> Tensor:
    """Centres [at most k, D] of points [n, D]. Each start is the point farthest from the others."""
    centres = points[:1]
    for _ in range(min(k, len(points)) - 1):
        centres = torch.cat([centres, points[torch.cdist(points, centres).amin(1).argmax(), None]])
    for _ in range(10):
        member = F.one_hot(torch.cdist(points, centres).argmin(1), len(centres)).T.float()
        member = member[member.any(1)]  # [centres, n]
        centres = member @ points / member.sum(1, keepdim=True)
    return centres


class Keys(nn.Module):
    """What the router knows of one task: a few unit vectors that stand for its images.

    Our addition is the `spread`, the main directions in which those images differ from each other.
    A difference along them says little about the task (it is the disease, or the framing), so it
    counts for little. With no directions this is the papers' cosine.
    """

    vectors: Tensor
    spread: Tensor
    radius: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.zeros(0, 0))  # [keys, D]
        self.register_buffer("spread", torch.zeros(0, 0))  # [directions, D]
        self.register_buffer("radius", torch.zeros(()))  # 1 - cosine, from a view to their mean

    def fit(self, queries: Tensor, count: int, directions: int = 0) -> None:
        self.vectors = F.normalize(k_means(queries, count), dim=-1)
        _, s, axes = torch.linalg.svd(queries - queries.mean(0), full_matrices=False)
        discount = s**2 / (s**2 + MINOR * s.square().sum() + 1e-6)  # near 1 for a main direction
        self.spread = (discount.sqrt()[:, None] * axes)[:directions].contiguous()
        self.radius = 1 - queries.mean(0).norm()

    def forward(self, query: Tensor) -> Tensor:
        """The similarity of each unit query [B, D] to its nearest key: [B]."""
        along = (query[:, None] - self.vectors) @ self.spread.T  # [B, keys, directions]
        return (query @ self.vectors.T + along.square().sum(-1) / 2).amax(1)  # cos = 1 - |q - K|²/2


class Method(nn.Module):
    """What the loop asks of a method. As it stands, this one trains nothing but a head.

    Whatever must outlive the process is a parameter or a buffer, made in `__init__` or `grow`.
    """

    lr: dict[str, float] = {"detection": 0.1, "classification": 0.01}  # for each kind it serves
    paper_lr = 0.01  # for --recipe paper
    defaults: dict[str, Any] = {}  # options that it sets
    isolated = False  # learning a task changes nothing of the earlier ones
    routes = False  # its output depends on the task that an image is routed to
    told_task = False  # it is given each test image's task, which makes it a bound
    at_once = False  # it learns all tasks together, which makes it a bound
    notice = ""  # said when it runs

    def __init__(self, model: Backbone, options: Options) -> None:
        super().__init__()
        self.model, self.options = model, options
        self.tasks: list[Task] = []
        self.keys: Any = nn.ModuleList()
        self.heads: Any = nn.ModuleList()

    @classmethod
    def top_blocks(cls, options: Options) -> int:
        """How many blocks it reaches. The rest are the cached trunk."""
        return options.layers

    # Learning

    def grow(self, task: Task) -> None:
        """Make room for a task, before learning it or before loading it."""
        self.tasks.append(task)
        self.keys.append(Keys())
        if self.isolated or not self.heads:
            self.heads.append(self.model.new_classes())
        self.head(-1).grow(task.names)

    def views(self, task: Task, stream: Sequence[Task], trunk: Trunk) -> list[View]:
        """What to train on. Only a bound may look at the `stream` of all tasks."""
        return training_views(task, self.options)

    def begin(self, views: list[View], trunk: Trunk) -> Groups:
        """Prepare the newest task, and return what to train besides the head."""
        return []

    def loss(self, batch: Batch, trunk: Trunk) -> Tensor:
        return self.model.loss(self(batch, -1), batch.targets(self.names(-1)))

    def end(self, views: list[View], trunk: Trunk) -> None:
        """After the last step: freeze, merge or remember."""

    # Predicting

    def route(self, query: Tensor) -> Tensor:
        """Eq. 5. Queries [B, D] -> each image's task [B]."""
        return self.similarity(query).argmax(1)

    def similarity(self, query: Tensor) -> Tensor:
        return torch.stack([keys(query) for keys in self.keys], 1)  # [B, N]

    def is_familiar(self, similarity: float) -> bool:
        """Is an image within a few of the tasks' own radii of some key?"""
        return 1 - similarity < FAMILIAR * max(self.radius(), 0.02)  # one view has no radius

    def crowded(self) -> list[str]:
        """The earlier tasks whose images the newest may take."""
        closest = self.similarity(self.keys[-1].vectors).amax(0).tolist()
        return [task.name for task, s in zip(self.tasks[:-1], closest) if 1 - s < self.radius()]

    def radius(self) -> float:
        return float(torch.stack([keys.radius for keys in self.keys]).mean())

    def hooks(self, task: int, query: Tensor) -> Hooks:
        """What goes into the frozen model for these images."""
        return Hooks()

    def classes(self, task: int) -> Tensor:
        return self.head(task)(self.names(task))  # [C, E]

    def forward(self, batch: Batch, task: int) -> Output:
        return self.model(batch.features, self.classes(task), self.hooks(task, batch.query))

    def predict(self, batch: Batch, task: int, trunk: Trunk) -> list[Prediction]:
        return self.model.decode(self(batch, task), self.names(task), self.tasks[task].multilabel)

    def names(self, task: int) -> list[str]:
        """The classes that are scored: the task's own, or all so far."""
        tasks = [self.tasks[task]] if self.options.vocabulary == "routed" else self.tasks
        return list(dict.fromkeys(name for each in tasks for name in each.names))

    def head(self, task: int) -> Classes:
        return self.heads[task if self.isolated else 0]


class Pool(Method):
    """One expert per task. It is trained once, and never again."""

    isolated = routes = True

    def __init__(self, model: Backbone, options: Options) -> None:
        super().__init__(model, options)
        self.experts: Any = nn.ModuleList()

    def new_expert(self, task: Task) -> nn.Module:
        return Hooks()

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.experts.append(self.new_expert(task))

    def begin(self, views: list[View], trunk: Trunk) -> Groups:
        return [{"params": self.experts[-1].parameters()}]

    def end(self, views: list[View], trunk: Trunk) -> None:
        self.experts[-1].requires_grad_(False)

    def hooks(self, task: int, query: Tensor) -> Hooks:
        return self.experts[task]

    def remove(self, task: int) -> None:
        del self.tasks[task], self.keys[task], self.heads[task], self.experts[task]


@torch.no_grad()
def answer(
    method: Method,
    samples: Sequence[Sample],
    trunk: Trunk,
    task: int | None = None,
    memo: dict[Any, Prediction] | None = None,
) -> Iterator[Answer]:
    """Route each image on its own and predict. Giving `task` bypasses the router.

    An isolated expert's answer never changes, so a `memo` spares all but the re-routed images.
    """
    method.eval()
    memo = memo if memo is not None and method.isolated else {}
    for batch in trunk.batches([View(sample, method.options.size) for sample in samples]):
        routes = method.route(batch.query).tolist() if task is None else [task] * len(batch.views)
        keys = [(v.key, s, len(method.names(s))) for v, s in zip(batch.views, routes)]
        for s in sorted(set(routes)):
            rows = [i for i, route in enumerate(routes) if route == s and keys[i] not in memo]
            if rows:
                part = Batch(
                    [batch.views[i] for i in rows], batch.features[rows], batch.query[rows]
                )
                memo.update(zip([keys[i] for i in rows], method.predict(part, s, trunk)))
        nearest = method.similarity(batch.query).amax(1).tolist()
        yield from map(Answer, routes, nearest, [memo[key] for key in keys])


def examine(
    method: Method, tasks: Iterable[int], trunk: Trunk, memo: dict[Any, Any]
) -> dict[int, list[Answer]]:
    """These tasks' test answers. In a pool, only an image that a new key wins is asked again."""
    settled = isinstance(method, Pool) and method.isolated and type(method).route is Method.route
    settled, found = settled and method.options.vocabulary == "routed", {}
    for i in tasks:
        task, told = method.tasks[i], i if method.told_task else None
        if settled and task in memo:
            answers, queries, best, known = memo[task]
            new = torch.stack([best, *(keys(queries) for keys in method.keys[known:])]).amax(0)
            if lost := (new > best).nonzero().flatten().tolist():
                again = answer(method, [task.test[j] for j in lost], trunk, told, memo)
                answers = list((dict(enumerate(answers)) | dict(zip(lost, again))).values())
        else:
            asked = answer(method, task.test, trunk, told, memo)
            answers = list(progress(asked, f"{task.name}: testing", len(task.test)))
            views = [View(sample, method.options.size) for sample in task.test]
            queries = torch.cat([batch.query.clone() for batch in trunk.batches(views)])
            new = method.similarity(queries).amax(1)
        found[i], memo[task] = answers, (answers, queries, new, len(method.tasks))
    return found


def score_all(method: Method, trunk: Trunk, memo: dict[Any, Any], last: bool = True) -> Row:
    """One row of the matrix. A task whose answers are unchanged keeps its score."""
    N = len(method.tasks)
    due = range(N) if last or method.options.rows == "all" else [N - 1]
    due = [i for i in due if method.tasks[i].test and (last or not method.at_once)]
    answers = examine(method, due, trunk, memo)
    for i, found in answers.items():
        if memo.get(i, [None])[0] is not found:
            memo[i] = found, score(method.tasks[i], found)
    return Row({i: memo[i][1] for i in answers}, answers)


def progress(items: Iterable, label: str, total: int | None = None) -> Iterable:
    """A bar with the time left, on a terminal only."""
    return tqdm(items, label, total, leave=False, disable=None)
