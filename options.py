"""The settings that the lesson reads. `Options()` is iDPA on the pretrained detector.

Each is also a flag of train.py, which has others for files and machines, and other defaults for
classification (support/options.py). Where the paper's value differs, it stands in brackets.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    seed: int = 0

    # The model
    size: int = 512  # an image's side in pixels (1024)
    layers: int = 3  # top blocks that take prompts or LoRA (6)
    tune_blocks: int = 3  # top blocks that the weight-tuning rivals train (12)
    vocabulary: str = "routed"  # score the routed task's names, or all names "seen" so far (seen)
    keys: int = 4  # routing keys per task (1)
    directions: int = 32  # of a task's own variety, which the router discounts (0)

    # Training, alike for all methods
    lr: float = 0.1
    epochs: float = 3.5  # passes over the views (5)
    batch: int = 1  # views per step
    views_per_image: int = 4  # augmented copies, with the image itself (1)
    min_views: int = 12  # per task (1)
    max_views: int = 100  # per task, or one per image if that is more
    zoom: float = 1.57  # a view spans 1 / zoom to zoom of its image
    rows: str = "all"  # "ends" scores a task only when it is learned, and at the end

    # iDPA
    ipg: bool = True  # generate the prompts from instances
    dpa: bool = True  # give the prompts a softmax of their own
    transfer: bool = True  # hand CCPKI's weights to the next task
    sites: str = "f"  # where prompts go: the vision, text or fusion layers
    gamma: float = 1.3  # γ, on each side of a box
    instances: int = 1000  # M, per class
    prompt_length: int = 10  # l
    projection_rank: int = 0  # of what W_k and W_v learn; 0 is full
    context: str = "instances"  # what IPG reads
    scale: str = "channel"  # the form of DPA's λ

    # ToRe
    max_depth: int = 3  # K
    gate: str = "learned"
    iteration_embedding: bool = True  # e_k
    rate: float = 0.5  # the share of tokens meant to enter the loop
    pooling: str = "gate"  # the head weights the patches by the "gate", or reads their "mean"
    refit: bool = True  # fit the head again when the expert is trained
    rank: int = 8  # LoRA's
    insert: int = 2  # the block that recurs, counted from the last
