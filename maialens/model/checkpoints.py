"""Maia-2's weights on disk. Every layout uses the official network's names for them."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from maialens import data
from maialens.downloads import fetch
from maialens.files import PathLike, atomic, check_format, format_stamp
from maialens.model.config import MaiaConfig

RELEASED = {
    "rapid": (
        "https://drive.google.com/uc?id=1gbC1-c7c0EQOPPAVpGWubezeEW8grVwc",
        "65aae8465eed5e65df66a24ea7370715579f9e5435098d06fe18bdb1e267e997",
    ),
    "blitz": (
        "https://drive.google.com/uc?id=1X-Z4J3PX3MQFJoa8gRt3aL8CIH0PWoyt",
        "5090d5d0d49dc29787c08d13febbed5b2da81a18c2ddcd8a90070cd3b43c44b2",
    ),
}
NAMES = ("mini", *RELEASED)
WEIGHTS_FILE = "model.safetensors"

# Our modules, and the official network's. N stands for a block's number.
_OFFICIAL_NAMES = {
    "cnn.stem.conv": "chess_cnn.conv1",
    "cnn.stem.norm": "chess_cnn.bn1",
    "cnn.blocks.N.first.conv": "chess_cnn.layers.N.conv1",
    "cnn.blocks.N.first.norm": "chess_cnn.layers.N.bn1",
    "cnn.blocks.N.second.conv": "chess_cnn.layers.N.conv2",
    "cnn.blocks.N.second.norm": "chess_cnn.layers.N.bn2",
    "cnn.out.conv": "chess_cnn.conv_last",
    "cnn.out.norm": "chess_cnn.bn_last",
    "embed": "to_patch_embedding.0",
    "ln_embed": "to_patch_embedding.1",
    "pos_embed": "pos_embedding",
    "skill_embed": "elo_embedding",
    "blocks.N.ln1": "transformer.elo_layers.N.0.norm",
    "blocks.N.attn.qkv": "transformer.elo_layers.N.0.to_qkv",
    "blocks.N.attn.skill_query": "transformer.elo_layers.N.0.elo_query",
    "blocks.N.attn.out": "transformer.elo_layers.N.0.to_out.0",
    "blocks.N.ln2": "transformer.elo_layers.N.1.net.0",
    "blocks.N.mlp.up": "transformer.elo_layers.N.1.net.1",
    "blocks.N.mlp.down": "transformer.elo_layers.N.1.net.4",
    "ln_final": "transformer.norm",
    "ln_pooled": "last_ln",
    "policy_head": "fc_1",
    "aux_head": "fc_2",
    "value_hidden": "fc_3_1",
    "value_head": "fc_3",
}


def official_key(key: str) -> str:
    """The official name of an entry of `HookedMaia.state_dict()`."""
    module = key.rsplit(".", 1)[0]
    official = _OFFICIAL_NAMES[re.sub(r"\.\d+\.", ".N.", module)]
    block = "".join(re.findall(r"\.(\d+)\.", module))
    return official.replace("N", block) + key.removeprefix(module)


def locate(source: PathLike) -> Path:
    """The file behind a name, a path or a folder. A released checkpoint is downloaded once."""
    if source == "mini":
        return data.FOLDER / "mini.safetensors"
    if source in RELEASED:
        url, sha256 = RELEASED[str(source)]
        file_name = f"{source}_model.pt"
        how = f"HookedMaia.from_pretrained('path/to/{file_name}'), or --model path/to/{file_name}"
        return fetch(url, file_name, sha256, how_to_pass=how)
    path = Path(source).expanduser()
    path = path / WEIGHTS_FILE if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no file {path}. Models known by name: {', '.join(NAMES)}."
        )
    return path


def read(path: Path) -> dict[str, Tensor]:
    """A checkpoint's weights under their official names."""
    if path.suffix == ".safetensors":
        check_format(_metadata(path), path, required=False)
    stored: Any
    try:
        if path.suffix == ".safetensors":
            stored = load_file(path)
        else:
            stored = torch.load(path, map_location="cpu", weights_only=True)
        stored = stored.get("model_state_dict", stored)
        return {key.removeprefix("module."): _as_fp32(tensor) for key, tensor in stored.items()}
    # A damaged pickle or zip can fail in nearly any way.
    except Exception as error:
        raise _unreadable(path, error) from error


def config_of(weights: dict[str, Tensor], path: Path) -> MaiaConfig:
    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, key)) for key in weights)

    try:
        d_heads, d_both_skills = weights["transformer.elo_layers.0.0.elo_query.weight"].shape
        d_mlp, d_model = weights["transformer.elo_layers.0.1.net.1.weight"].shape
        n_ctx, n_channels, _, _ = weights["chess_cnn.conv_last.weight"].shape
        d_value = len(weights["fc_3_1.weight"])
    except KeyError as error:
        raise ValueError(f"{path} is not a Maia-2 checkpoint: it has no {error}.") from None
    return MaiaConfig(
        n_channels=n_channels,
        n_cnn_blocks=count(r"chess_cnn\.layers\.\d+\.conv1\.weight"),
        n_ctx=n_ctx,
        d_model=d_model,
        n_layers=count(r"transformer\.elo_layers\.\d+\.0\.to_qkv\.weight"),
        n_heads=d_heads // MaiaConfig.d_head,
        d_mlp=d_mlp,
        d_skill=d_both_skills // 2,
        d_value=d_value,
    )


def state_for(
    expected: dict[str, Tensor], weights: dict[str, Tensor], path: Path
) -> dict[str, Tensor]:
    """The weights under our names, if they are all there, finite and of the expected shapes."""
    like = {official_key(key): tensor for key, tensor in expected.items()}
    common = like.keys() & weights.keys()
    faults = {
        "lacks": like.keys() - common,
        "has the unknown": weights.keys() - common,
        "has the wrong shape for": {key for key in common if weights[key].shape != like[key].shape},
        "has NaN or infinity in": {key for key in common if not weights[key].isfinite().all()},
    }
    for fault, keys in faults.items():
        if keys:
            raise ValueError(
                f"{path} is not a sound Maia-2 checkpoint: "
                f"it {fault} {', '.join(sorted(keys)[:3])}."
            )
    return {key: weights[official_key(key)] for key in expected}


def write(state: dict[str, Tensor], folder: PathLike) -> Path:
    path = Path(folder).expanduser() / WEIGHTS_FILE
    if path.exists() and not _metadata(path).keys() >= format_stamp().keys():
        raise FileExistsError(f"{path} was not written by maialens. Save to another folder.")
    weights = {official_key(key): tensor.cpu().contiguous() for key, tensor in state.items()}
    with atomic(path) as partial:
        save_file(
            weights, partial, metadata={key: str(value) for key, value in format_stamp().items()}
        )
    return path


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise _unreadable(path, error) from error


def _as_fp32(tensor: Tensor) -> Tensor:
    # A copy, so that the model does not depend on a mapped file that may be replaced.
    return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _unreadable(path: Path, error: Exception) -> ValueError:
    return ValueError(
        f"{path} is cut off, or is not a checkpoint that holds only weights "
        f"({type(error).__name__}). Fetch it again."
    )
