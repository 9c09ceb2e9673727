"""Build a frozen backbone and load public weights into it.

Two constants are folded into the weights here, so that one block serves both models: DINOv2's
LayerScale, and the c = 1.702 that makes OWL-ViT's QuickGELU a SiLU: x σ(c x) = SiLU(c x) / c.
"""

import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from torch import Tensor

from classifier import Classifier
from data import InputError, Kind
from glip_mini import Detector, TextEncoder
from support.backbones import tiny
from support.backbones.precision import choose_device, choose_precision, freeze
from support.options import Options
from transformer import Backbone, Shape, ViT

HUB = {
    "detection": ("google/owlvit-base-patch32", "cbc355fb364588351c5d51c7f74465e8e7ec6f72"),
    "classification": ("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"),
}
_FILES = {
    "detection": ["config.json", "vocab.json", "merges.txt", "model.safetensors"],
    "classification": ["config.json", "model.safetensors"],
}
_CLIP_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
State = dict[str, Tensor]


def load_backbone(kind: Kind, options: Options, top: int) -> Backbone:
    """The frozen model, with `top` blocks open to methods, on its device and in its precision."""
    device = choose_device(options.device)
    if options.backbone == "pretrained":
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
    asked = options.precision if options.backbone == "pretrained" else "fp32"
    return freeze(model, device, choose_precision(asked, device))


def download(kind: Kind, remedy: str = "give --weights DIR, or try --backbone tiny") -> Path:
    from huggingface_hub import hf_hub_download  # slow to import, and not needed with --weights

    repo, revision = HUB[kind]
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it logs every retry
    try:  # at a pinned revision, a cached file is returned without asking the network
        paths = [hf_hub_download(repo, name, revision=revision) for name in _FILES[kind]]
    except Exception as error:  # a dropped download raises the HTTP library's own errors
        raise InputError(
            f"cannot download {repo} ({type(error).__name__}): connect to the network, {remedy}"
        ) from error
    return Path(paths[0]).parent


def _from_folder(kind: Kind, folder: Path, top: int) -> Backbone:
    for name in _FILES[kind]:
        if not (folder / name).is_file():
            raise InputError(f"{folder / name}: no such file; --weights needs it for {kind}")
    build, family = (_owlvit, "owlvit") if kind == "detection" else (_dinov2, "dinov2")
    try:
        config = json.loads((folder / "config.json").read_bytes())
        if config["model_type"] != family or config.get("use_swiglu_ffn"):
            raise InputError(f"{folder}: {kind} needs {family} weights, ViT-L at most")
        model, state = build(folder, config, load_file(folder / "model.safetensors"), top)
        model.load_state_dict({k: v.float() for k, v in state.items()}, assign=True)
    except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
        raise InputError(f"{folder}: cannot read these as {family} weights ({cause})") from error
    with open(folder / "model.safetensors", "rb") as file:
        model.identity = hashlib.file_digest(file, "sha256").hexdigest()
    return model


def _rename(source: State, names: dict[str, str]) -> State:
    """Our name -> theirs, for whole modules."""
    return {
        f"{ours}.{part}": source[f"{theirs}.{part}"]
        for ours, theirs in names.items()
        for part in ("weight", "bias")
        if f"{theirs}.{part}" in source
    }


def _block(source: State, ours: str, theirs: str, names: list[str], scales: list[Any]) -> State:
    """`scales` multiply the attention's output, the MLP's hidden layer and the MLP's output."""
    parts = ["attn.norm", "attn.q", "attn.k", "attn.v", "attn.out", "norm", "up", "down"]
    state = _rename(source, {part: f"{theirs}.{name}" for part, name in zip(parts, names)})
    for part, scale in zip(("attn.out", "up", "down"), map(torch.as_tensor, scales)):
        state[f"{part}.weight"] = state[f"{part}.weight"].float() * scale.reshape(-1, 1)
        state[f"{part}.bias"] = state[f"{part}.bias"].float() * scale
    state["attn_bias"] = state.pop("attn.out.bias")
    return {f"{ours}.{name}": value for name, value in state.items()}


def _owlvit(folder: Path, config: dict, source: State, top: int) -> tuple[Backbone, State]:
    v, t = "owlvit.vision_model", "owlvit.text_model"
    patches = source[f"{v}.embeddings.patch_embedding.weight"]
    state = {
        "vit.embed.weight": patches.flatten(1),
        "vit.embed.bias": torch.zeros(len(patches)),
        "vit.cls": source[f"{v}.embeddings.class_embedding"][None, None],
        "vit.position": source[f"{v}.embeddings.position_embedding.weight"][None],
        "text.embed": source[f"{t}.embeddings.token_embedding.weight"],
        "text.position": source[f"{t}.embeddings.position_embedding.weight"],
    }
    modules = {
        "vit.first_norm": f"{v}.pre_layernorm",
        "vit.last_norm": f"{v}.post_layernorm",
        "text.last_norm": f"{t}.final_layer_norm",
        "text.project": "owlvit.text_projection",
        "merge_norm": "layer_norm",
        "to_class": "class_head.dense0",
        "shift": "class_head.logit_shift",
        "scale": "class_head.logit_scale",
        "box_mlp.0": "box_head.dense0",
        "box_mlp.2": "box_head.dense1",
        "to_box": "box_head.dense2",
    }
    state |= _rename(source, modules)
    attention = [f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")]
    names = ["layer_norm1", *attention, "layer_norm2", "mlp.fc1", "mlp.fc2"]
    sizes = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    vision, text = config["vision_config"], config["text_config"]
    for ours, theirs, tower in (("vit", v, vision), ("text", t, text)):
        for i in range(tower["num_hidden_layers"]):
            layer = f"{theirs}.encoder.layers.{i}"
            state |= _block(source, f"{ours}.blocks.{i}", layer, names, [1, 1.702, 1])
            state[f"{ours}.blocks.{i}.down.weight"] /= 1.702  # but not its bias
    patch, (vocabulary, _), length = (
        patches.shape[-1],
        state["text.embed"].shape,
        len(state["text.position"]),
    )
    with torch.device("meta"):  # no time is spent on weights that are about to be replaced
        vit = ViT(Shape(*map(vision.get, sizes)), patch, vision["image_size"] // patch, True)
        tokenize = clip_tokenizer(folder, length)
        encoder = TextEncoder(Shape(*map(text.get, sizes)), vocabulary, length, tokenize)
        return Detector(vit, encoder, top), state


def _dinov2(folder: Path, config: dict, source: State, top: int) -> tuple[Backbone, State]:
    modules = {"vit.embed": "embeddings.patch_embeddings.projection", "vit.last_norm": "layernorm"}
    state = _rename(source, modules)
    state["vit.embed.weight"] = state["vit.embed.weight"].flatten(1)
    state["vit.cls"] = source["embeddings.cls_token"]
    state["vit.position"] = source["embeddings.position_embeddings"]
    attention = [f"attention.attention.{name}" for name in ("query", "key", "value")]
    names = ["norm1", *attention, "attention.output.dense", "norm2", "mlp.fc1", "mlp.fc2"]
    D, depth, patch = config["hidden_size"], config["num_hidden_layers"], config["patch_size"]
    for i in range(depth):
        layer = f"encoder.layer.{i}"
        first, second = (source[f"{layer}.layer_scale{j}.lambda1"] for j in (1, 2))
        state |= _block(source, f"vit.blocks.{i}", layer, names, [first, 1, second])
    heads, hidden = config["num_attention_heads"], int(D * config["mlp_ratio"])
    shape = Shape(D, depth, heads, hidden, config["layer_norm_eps"], silu=False)
    with torch.device("meta"):
        return Classifier(ViT(shape, patch, config["image_size"] // patch, False), top), state


def clip_tokenizer(folder: Path, length: int) -> Callable[[str], list[int]]:
    """CLIP's byte-pair encoding, between its start and end tokens."""
    files = str(folder / "vocab.json"), str(folder / "merges.txt")
    try:
        tokenizer = Tokenizer(models.BPE.from_file(*files, end_of_word_suffix="</w>"))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(error) from error
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    words = pre_tokenizers.Split(Regex(_CLIP_WORDS), "removed", invert=True)
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    tokenizer.add_special_tokens(["!"])  # OWL-ViT's padding token
    start, end = (tokenizer.get_vocab()[f"<|{mark}oftext|>"] for mark in ("start", "end"))

    def tokenize(name: str) -> list[int]:
        ids = tokenizer.encode(name).ids
        if len(ids) > length - 2:
            raise InputError(
                f"the class name {name!r} takes {len(ids)} tokens, and the text encoder's limit "
                f"is {length - 2}: give it a shorter one with --names"
            )
        return [start, *ids, end]

    return tokenize
