"""Hook names: from what users type to what the model has, or to an error that helps."""

import difflib
from collections.abc import Callable, Collection, Iterable

from transformer_lens.utilities import get_act_name

HookName = str | tuple[str] | tuple[str, int] | tuple[str, int, str]
"""A full name, or TransformerLens's short form: `"pooled"`, `("resid_post", 1)`."""

NamesFilter = str | Iterable[HookName] | Callable[[str], bool] | None


def candidates(name: HookName, n_layers: int) -> list[str]:
    """The full names for which a name may stand, likeliest first."""
    if isinstance(name, str):
        return [name, get_act_name(name)]
    kind, *place = name
    if place and isinstance(place[0], int) and place[0] < 0:
        place[0] += n_layers
    in_attention = [f"blocks.{place[0]}.attn.hook_{kind}"] if len(place) == 1 else []
    return [get_act_name(kind, *place), *in_attention]


def resolve(name: HookName, known: Collection[str], n_layers: int) -> str:
    """The full name among `known`, or a `KeyError` that suggests the nearest."""
    if isinstance(name, str) and name in known:
        return name
    options = candidates(name, n_layers)
    for option in options:
        if option in known:
            return option
    nearest = difflib.get_close_matches(options[0], known, n=3, cutoff=0)
    hint = " SAE hooks exist only while an SAE is attached." if "hook_sae" in options[0] else ""
    raise UnknownHookError(f"There is no {name!r} here. The nearest: {', '.join(nearest)}.{hint}")


def select(names_filter: NamesFilter, known: Collection[str], n_layers: int) -> list[str]:
    """The full names that a filter picks: at least one."""
    if names_filter is None:
        return list(known)
    if callable(names_filter):
        names = [name for name in known if names_filter(name)]
    else:
        short_form = isinstance(names_filter, tuple) and any(
            isinstance(n, int) for n in names_filter
        )
        given = [names_filter] if isinstance(names_filter, str) or short_form else names_filter
        names = [resolve(name, known, n_layers) for name in given]  # type: ignore[arg-type]
    if not names:
        raise UnknownHookError("The filter matches no hook point. `model.hook_dict` lists them.")
    return list(dict.fromkeys(names))


class UnknownHookError(KeyError, ValueError):
    def __str__(self) -> str:
        return str(self.args[0])
