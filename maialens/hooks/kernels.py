"""Faster ways to the same products, for fp32 on a CPU when no derivative is wanted.

Nothing is kept between calls, so they follow weights that have been edited. `model.fast_paths =
False` turns them off.
"""

from functools import cache

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn
from torch.autograd import forward_ad

from maialens.hooks.forward_pass import fast_paths_are_on

# With AVX-512, oneDNN's products are twice as fast as MKL's on AMD's processors.
_CPU = torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else None
_LARGE_MATRIX, _LARGE_PRODUCT = 2**19, 2**21
_WIDE, _BOARDS_AT_ONCE = 192, 128
_POINTS = (0, 1, -1, 2, -0.5)


def is_plain_inference(*tensors: Tensor | None) -> bool:
    """Whether a fast path may handle these tensors: nothing can want a derivative of them."""

    def is_plain(tensor: Tensor) -> bool:
        return (
            type(tensor) in (Tensor, nn.Parameter)
            and not (tensor.requires_grad and torch.is_grad_enabled())
            # Not inside a `torch.func` transform, and without a tangent for forward mode.
            and torch.func.debug_unwrap(tensor) is tensor
            and forward_ad.unpack_dual(tensor).tangent is None
        )

    return fast_paths_are_on() and all(is_plain(t) for t in tensors if t is not None)


def apply_to(x: Tensor, *weights: Tensor | None) -> bool:
    """Whether the kernels here can stand in for torch's own."""
    in_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.is_cpu and in_fp32 and is_plain_inference(x, *weights)


def linear(
    x: Float[Tensor, "*batch n_in"],
    weight: Float[Tensor, "n_out n_in"],
    bias: Float[Tensor, " n_out"] | None = None,
) -> Float[Tensor, "*batch n_out"]:
    is_large = weight.numel() >= _LARGE_MATRIX or x.numel() * len(weight) >= _LARGE_PRODUCT
    if _CPU == "AVX512" and is_large:
        return _onednn(x.contiguous(), weight, bias)
    return F.linear(x, weight, bias)


def convolve(
    x: Float[Tensor, "batch n_in 8 8"], weight: Float[Tensor, "n_out n_in 3 3"]
) -> Float[Tensor, "batch n_out 8 8"]:
    if len(x) == 1 and _CPU == "AVX512" and weight.numel() >= _LARGE_MATRIX:
        return _convolve_one(x, weight)
    is_wide = weight.shape[0] == weight.shape[1] >= _WIDE
    if _CPU in ("AVX2", "AVX512") and is_wide and len(x) >= _BOARDS_AT_ONCE // 2:
        return winograd(x, weight)
    return F.conv2d(x, weight, padding=1)


def winograd(
    x: Float[Tensor, "batch channel 8 8"], weight: Float[Tensor, "channel channel 3 3"]
) -> Float[Tensor, "batch channel 8 8"]:
    """A padded 3x3 convolution by F(4x4, 3x3) (Lavin and Gray, 2016).

    A board is four tiles. Each becomes 36 numbers per channel, where the convolution is a plain
    product over channels: 144 of them for a board, instead of 576. The transforms are separable,
    but two thin products are bound by memory, and take as long as one dense product.
    """
    to_points, filter_to_points, to_board = _transforms()
    width = len(weight)
    filters = (filter_to_points @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, width, width)
    squares, out = x.flatten(2).permute(2, 0, 1), x.new_empty(len(x), 64, width)
    n_parts = -(-len(x) // _BOARDS_AT_ONCE)
    parts = zip(squares.tensor_split(n_parts, dim=1), out.tensor_split(n_parts), strict=True)
    for part, result in parts:
        points = _onednn(to_points, part.flatten(1).T)
        for tiles, filter_there in zip(points.view(36, -1, width), filters, strict=True):
            tiles.copy_(linear(tiles, filter_there))
        result.copy_(_onednn(to_board, points.T).view(64, -1, width).transpose(0, 1))
    return out.view(-1, 8, 8, width).permute(0, 3, 1, 2)


@cache
def _transforms() -> tuple[Float[Tensor, "144 64"], Float[Tensor, "36 9"], Float[Tensor, "64 144"]]:
    def evaluation(n_terms: int) -> Tensor:
        """A polynomial's values at the points, and at infinity."""
        powers = torch.vander(torch.tensor(_POINTS).double(), n_terms, increasing=True)
        return torch.cat([powers, torch.eye(n_terms)[-1:]])

    def on_a_board(by_tile: Tensor) -> Tensor:
        return einsum(by_tile, by_tile, "s p i, t q j -> p q s t i j").reshape(144, 64).float()

    inward, outward = torch.zeros(2, 6, 10).double(), torch.zeros(2, 6, 8).double()
    for tile, start in enumerate((0, 4)):
        inward[tile, :, start : start + 6] = evaluation(6).inverse().T
        outward[tile, :, start : start + 4] = evaluation(4)
    for_filters = torch.kron(evaluation(3), evaluation(3)).float()
    return on_a_board(inward[..., 1:-1]), for_filters, on_a_board(outward).T.contiguous()


def _convolve_one(
    x: Float[Tensor, "1 n_in 8 8"], weight: Float[Tensor, "n_out n_in 3 3"]
) -> Float[Tensor, "1 n_out 8 8"]:
    padded = F.pad(x[0].permute(1, 2, 0), (0, 0, 1, 1, 1, 1))
    windows = padded.unfold(0, 3, 1).unfold(1, 3, 1).permute(0, 1, 3, 4, 2).reshape(64, -1)
    # The weights come first: oneDNN repacks its second operand, which costs more than the product.
    product = _onednn(weight.permute(0, 2, 3, 1).flatten(1), windows.contiguous())
    return product.T.contiguous().view(1, 8, 8, -1).permute(0, 3, 1, 2)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return device.type == "cpu" and native
