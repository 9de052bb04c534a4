"""Saving and loading SAEs, in SAE-Lens's own format."""

from pathlib import Path

import torch
from safetensors import SafetensorError

from maialens import data
from maialens.hooks.saes import SAE
from maialens.hooks.torch_settings import own_settings
from maialens.plumbing.checksums import CHECKSUMS, require_utf8, verify_checksums, write_checksums
from maialens.plumbing.devices import default_device
from maialens.plumbing.downloads import HubFile, require_hub
from maialens.plumbing.files import DamagedError, PathLike, atomic, check_format


def save_sae(sae: SAE, folder: PathLike) -> Path:
    """Save an SAE, whole or not at all, in a folder that `sae_lens.SAE.load_from_disk` reads.

    Args:
        sae: Any SAE-Lens SAE.
        folder: A folder that is empty or does not exist. Nothing is ever overwritten.

    Returns:
        The folder, which holds SAE-Lens's two files and their checksums.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as parent:
    ...     sorted(path.name for path in save_sae(load_sae("mini"), f"{parent}/a").iterdir())
    ['cfg.json', 'checksums.json', 'sae_weights.safetensors']
    """
    folder = require_unused(folder)
    # A link to an empty folder stays a link.
    with atomic(folder.resolve()) as partial:
        sae.save_model(partial)
        write_checksums(partial)
    return folder


def require_unused(folder: PathLike) -> Path:
    """The folder as a path, unless saving there would overwrite something."""
    require_utf8(folder := Path(folder).expanduser())
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is in use. Save to a new folder, or remove this one.")
    return folder


@own_settings()
def load_sae(
    folder: PathLike, device: str | torch.device | None = None, *, sae_id: str | None = None
) -> SAE:
    """Load an SAE in SAE-Lens's format, from a folder or from the Hugging Face hub.

    Args:
        folder: The folder; or `"mini"` or `"maia3-mini"`, for the SAE that ships with that model;
            or `"maia3-mini-mlp-0"` to `"maia3-mini-mlp-3"`, for its transcoders; or
            `"maia-1100"` to `"maia-1900"`, for that network's part of one crosscoder.
            With `sae_id`, it is a repository on the hub, as in `"user/my-saes"`.
        device: Where the SAE runs. By default CUDA if there is one, else the CPU.
        sae_id: The SAE's folder in that repository. `sae_lens.SAE.from_pretrained` fetches it, and
            gives it in fp32.

    Returns:
        The SAE-Lens SAE, frozen and in the dtype in which it was saved.

    >>> load_sae("mini").cfg.metadata.model_fingerprint == model.fingerprint
    True
    """
    import sae_lens

    if sae_id is None:
        path = data.FOLDER / f"{folder}-sae" if folder in data.SAES else Path(folder).expanduser()
        sae = _from_disk(path)
    else:
        if not HubFile(str(folder), f"{sae_id}/cfg.json").cached():
            require_hub()
        sae, path = sae_lens.SAE.from_pretrained(str(folder), sae_id), Path(folder, sae_id)
    check_format(sae.cfg.metadata.to_dict(), path, required=False)
    # Its own copy of the weights, so that it does not depend on a mapped file.
    for weight in sae.parameters():
        weight.data = weight.data.clone()
    return sae.to(default_device(device)).requires_grad_(False).eval()


def _from_disk(folder: Path) -> SAE:
    import sae_lens

    require_utf8(folder)
    cure = "Restore it from a copy, or train it again."
    verify_checksums(folder, f"{cure} If you changed it on purpose, remove {CHECKSUMS}.")
    if not (folder / "cfg.json").is_file():
        raise FileNotFoundError(f"{folder} is not an SAE's folder: it has no cfg.json.")
    try:
        # On the CPU, so that only the files can be at fault. safetensors also refuses "mps:0".
        return sae_lens.SAE.load_from_disk(folder, device="cpu")
    except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise DamagedError(
            f"The SAE in {folder} is cut off or damaged ({error}). {cure}"
        ) from error
