"""Build a frozen backbone, and load public weights into it from the hub or from `--weights`."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from data import InputError, Kind
from glip_mini import Detector
from options import Options, option
from support.backbones import checkpoints, tiny
from support.backbones.hub import download
from support.backbones.precision import choose_device, choose_precision, freeze
from transformer import Backbone

CACHE_MB = 256  # more saves little, since reading a view back is far quicker than a step on it
_FAMILIES = {  # by config.json's model_type; timm's files have none
    "detection": {"owlvit": checkpoints.owlvit},
    "classification": dict.fromkeys(["dinov2", "vit_mae"], checkpoints.dinov2_or_mae),
}


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """Which frozen model runs, and on what."""

    backbone: str = option(
        "pretrained",
        "tiny is pretrained on the spot and downloads nothing; random is tiny untrained",
        choices=["pretrained", "tiny", "random"],
    )
    routing_height: float | None = option(
        None, "the share of the blocks below the layer that routing reads (papers: 1)", high=1
    )
    device: str = option(
        "auto", "auto is CUDA if it runs", choices=["auto", "cpu", "cuda", "mps"], scope="command"
    )
    precision: str = option(
        "auto",
        "auto is the run's own, or for a new run bf16 where the hardware has it",
        choices=["auto", "fp32", "bf16", "int8"],
        scope="command",
    )
    weights: str | None = option(
        None, "a folder of weights, in place of the download", scope="command", path=True
    )
    cache: str | None = option(
        None, "keep frozen features here; guard it as the images", scope="command", path=True
    )
    cache_gb: float = option(20, "the most that --cache may hold", low=1e-9, scope="command")
    cache_mb: int = option(
        CACHE_MB, "memory for features; more go to a temporary file", high=2**40, scope="command"
    )

    # No flags: a stored run sets these
    corner: bool | None = option(None, "")  # crop the positions; None does if the image is small
    trained_in: tuple[str, ...] = option(("bf16",), "")  # auto is the first that runs here, or fp32

    def __post_init__(self) -> None:
        for name in ("weights", "cache"):
            if path := getattr(self, name):
                object.__setattr__(self, name, os.path.expanduser(path))  # the class is frozen


def load_backbone(kind: Kind, options: ModelOptions, top: int) -> Backbone:
    """The frozen model, with `top` blocks open to methods, on its device and in its precision."""
    device, pretrained = choose_device(options.device), options.backbone == "pretrained"
    if not pretrained and options.precision not in ("auto", "fp32"):
        raise InputError(f"--backbone {options.backbone} runs only in fp32; drop --precision")
    if pretrained:
        folder = Path(options.weights) if options.weights else download(kind)
        model = _from_folder(kind, folder, top)
    else:
        model = tiny.load(kind, top, options.backbone == "tiny", device)
    depth, patch = model.vit.shape.depth, model.vit.patch
    if top > depth:
        raise InputError(f"the backbone has {depth} blocks, so the top cannot have {top}")
    if options.size % patch:
        raise InputError(f"--size {options.size} is not a multiple of the patch size, {patch}")
    if options.routing_height is not None:
        model.key_depth = max(1, int(options.routing_height * depth))
    if isinstance(model, Detector):
        small = pretrained and model.is_small(options.size)
        model.corner = small if options.corner is None else options.corner
    preferred = options.trained_in if pretrained else ()
    return freeze(model, device, choose_precision(options.precision, preferred, model, device))


def _from_folder(kind: Kind, folder: Path, top: int) -> Backbone:
    alone = list(folder.glob("*.safetensors"))
    weights = _needed(alone[0] if len(alone) == 1 else folder / "model.safetensors")
    families = " or ".join(_FAMILIES[kind])
    try:
        source = load_file(weights)
        if kind == "classification" and "patch_embed.proj.weight" in source:
            build, config = checkpoints.timm, _settings(folder / "config.json")
        else:
            config = _settings(_needed(folder / "config.json"))
            if config["model_type"] not in _FAMILIES[kind]:
                raise InputError(f"{folder}: {kind} needs {families} weights")
            build = _FAMILIES[kind][config["model_type"]]
        if kind == "detection" and not (folder / "tokenizer.json").is_file():
            for name in ("vocab.json", "merges.txt"):
                _needed(folder / name, ", or tokenizer.json")
        model, state = build(folder, config, source, top)
        model.load_state_dict({k: v.float() for k, v in state.items()}, assign=True)
        with open(weights, "rb") as file:
            model.identity = hashlib.file_digest(file, "sha256").hexdigest()
        _read_normalisation(model, folder, config.get("pretrained_cfg", {}))
    except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise InputError(f"{folder}: cannot read these as {families} weights ({cause})") from error
    return model


def _needed(path: Path, otherwise: str = "") -> Path:
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path}: a link to a file that is not here; copy the folder with cp -rL")
    if not path.is_file():
        raise InputError(f"{path}: no such file; --weights needs it{otherwise}")
    return path


def _settings(path: Path) -> dict:
    there = path.exists() or path.is_symlink()
    return dict(json.loads(_needed(path).read_bytes())) if there else {}


def _read_normalisation(model: Backbone, folder: Path, timm: dict) -> None:
    """The pixels' scale that the folder states. An unusual one becomes part of the identity."""
    stated = _settings(folder / "preprocessor_config.json")
    usual, pixel = model.get_buffer("pixel"), torch.tensor([[0.0] * 3, [1.0] * 3])
    if stated.get("do_normalize", True):
        for row, name in zip(pixel, ("mean", "std")):
            row[:] = torch.tensor(stated.get(f"image_{name}", timm.get(name, getattr(model, name))))
    pixel /= 255 * stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 255
    if not (pixel.isfinite().all() and (pixel[1] > 0).all()):
        raise ValueError("the pixels' stated deviation or scale is not a positive number")
    if not torch.allclose(pixel, usual):
        usual.copy_(pixel)
        model.identity = f"{hashlib.sha256(pixel.numpy().data).hexdigest()[:6]}+{model.identity}"


def as_trained(model: Backbone, identity: str) -> None:
    """A run that learned on the usual pixel scale keeps it, whatever the weights' folder states."""
    if model.identity.endswith(f"+{identity}"):
        model.get_buffer("pixel").copy_(torch.tensor([model.mean, model.std]))
        model.identity = identity
