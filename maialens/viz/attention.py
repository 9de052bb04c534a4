"""Attention patterns, drawn by circuitsvis."""

from markupsafe import Markup

from maialens.hooks.cache import Cache
from maialens.viz import style
from maialens.viz.html import View, render


def attention(cache: Cache, layer: int, position: int = 0) -> View:
    """Every head of a layer, for one position. The tokens are channels of the CNN, not squares."""
    from circuitsvis.attention import attention_heads

    patterns = cache["pattern", layer]
    patterns = (patterns[position] if cache.has_batch_dim else patterns).float().cpu()
    n_heads, n_queries, n_tokens = patterns.shape
    if n_queries != n_tokens:
        raise ValueError("The cache has only some tokens' attention. Make it without pos_slice.")
    # circuitsvis does not escape labels, so it gets none of a user's.
    drawn = attention_heads(
        patterns,
        tokens=["token"] * n_tokens,  # it adds each one's index
        attention_head_names=[f"Head {head}" for head in range(n_heads)],
        positive_color=style.BLUE,
        mask_upper_tri=False,
    )
    # `local_src` carries its script; any other way of showing it reaches for the network.
    title = f"Attention in layer {layer}"
    page = render("page.html.jinja", title=title, body=Markup(drawn.local_src))
    return View(
        title,
        render("frame.html.jinja", title=title, page=str(page), height=1230 + 130 * (n_heads // 6)),
    )
