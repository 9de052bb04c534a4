"""Saving and loading SAEs, in SAE-Lens's own format."""

from pathlib import Path

import torch
from safetensors import SafetensorError

from maialens import data
from maialens.files import PathLike, atomic, check_format
from maialens.hooks.saes import SAE
from maialens.hooks.staged import default_device


def save_sae(sae: SAE, folder: PathLike) -> Path:
    """Write a new folder that `sae_lens.SAE.load_from_disk` reads, whole or not at all."""
    folder = Path(folder).expanduser()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is in use. Save to a new folder, or remove this one.")
    with atomic(folder) as partial:
        sae.save_model(partial)
    return folder


def load_sae(folder: PathLike, device: str | torch.device | None = None) -> SAE:
    """An SAE from a folder in SAE-Lens's format, frozen.

    `"mini"` is the one that ships with maialens, on mini's pooled `blocks.1.hook_resid_post`.
    """
    import sae_lens

    folder = data.FOLDER / "mini-sae" if folder == "mini" else Path(folder).expanduser()
    if not (folder / "cfg.json").is_file():
        raise FileNotFoundError(f"{folder} is not an SAE's folder: it has no cfg.json.")
    try:
        sae = sae_lens.SAE.load_from_disk(folder, device=str(default_device(device)))
    except (ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise ValueError(f"The SAE in {folder} is cut off or damaged ({error}).") from error
    check_format(sae.cfg.metadata.to_dict(), folder, required=False)
    # Its own copy of the weights, so that it does not depend on a mapped file.
    for weight in sae.parameters():
        weight.data = weight.data.clone()
    return sae.requires_grad_(False).eval()
