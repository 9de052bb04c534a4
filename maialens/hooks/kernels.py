"""Faster ways to the same products, for fp32 on a CPU.

Nothing is kept between calls, so they follow weights that have been edited. In a model,
`model.fast_paths = False` turns them off.
"""

from functools import cache
from typing import Any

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
_WIDE, _BOARDS_AT_ONCE = 192, 256
_POINTS = (0, 1, -1, 2, -0.5)


def is_plain_inference(*tensors: Tensor) -> bool:
    """Whether a fast path may handle these tensors: nothing can want a derivative of them."""
    return fast_paths_are_on() and all(map(_is_plain, tensors)) and not _need_gradients(tensors)


def linear(
    x: Float[Tensor, "*batch n_in"],
    weight: Float[Tensor, "n_out n_in"],
    bias: Float[Tensor, " n_out"] | None = None,
) -> Float[Tensor, "*batch n_out"]:
    """`F.linear`, with it and its gradients computed by the library that is fastest here."""
    tensors = (x, weight) if bias is None else (x, weight, bias)
    is_large = weight.numel() >= _LARGE_MATRIX or x.numel() * len(weight) >= _LARGE_PRODUCT
    if _CPU == "AVX512" and is_large and x.numel() and all(map(_suits_onednn, tensors)):
        if not _need_gradients(tensors):
            return _onednn(x, weight, bias)
        # Autograd cannot keep a tensor from inference mode.
        if not (x.is_inference() or weight.is_inference()):
            return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        of_x, of_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if of_weight else None, weight if of_x else None)
        ctx.is_transposed = weight.T.is_contiguous()
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (gradient,) = ctx.saved_tensors, gradients
        by_output, of_weight = gradient.reshape(-1, gradient.shape[-1]).T, None
        if x is not None:
            by_input = x.reshape(-1, x.shape[-1]).T
            # In the weight's own layout, to which autograd would otherwise copy it.
            of_weight = (
                linear(by_input, by_output).T if ctx.is_transposed else linear(by_output, by_input)
            )
        of_x = None if weight is None else linear(gradient, weight.T)
        return of_x, of_weight, by_output.sum(1) if ctx.needs_input_grad[2] else None


def convolve(
    x: Float[Tensor, "batch n_in 8 8"],
    weight: Float[Tensor, "n_out n_in 3 3"],
    gain: Float[Tensor, " n_out"],
    bias: Float[Tensor, " n_out"],
) -> Float[Tensor, "batch n_out 8 8"]:
    """A padded convolution, with a gain and a bias for each channel of its output."""
    is_fast = is_plain_inference(x, weight, gain, bias) and _suits_onednn(x)
    is_wide = weight.shape[0] == weight.shape[1] >= _WIDE
    if is_fast and _CPU in ("AVX2", "AVX512") and is_wide and len(x) >= _BOARDS_AT_ONCE // 4:
        return winograd(x, weight, gain, bias)
    if is_fast and _CPU == "AVX512" and len(x) == 1 and weight.numel() >= _LARGE_MATRIX:
        return torch.addcmul(bias[:, None, None], _convolve_one(x, weight), gain[:, None, None])
    # The gain goes to whichever is smaller, the weights or the result.
    if is_fast and weight.numel() < x.numel():
        return F.conv2d(channels_last(x), weight * gain[:, None, None, None], bias, padding=1)
    convolved = F.conv2d(channels_last(x), weight, padding=1)
    return torch.addcmul(bias[:, None, None], convolved, gain[:, None, None])


def channels_last(x: Float[Tensor, "batch channel 8 8"]) -> Float[Tensor, "batch channel 8 8"]:
    """The layout in which convolutions are fastest. `memory_format=` would fail under `vmap`."""
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def winograd(
    x: Float[Tensor, "batch channel 8 8"],
    weight: Float[Tensor, "channel channel 3 3"],
    gain: Float[Tensor, " channel"],
    bias: Float[Tensor, " channel"],
) -> Float[Tensor, "batch channel 8 8"]:
    """`convolve` by F(4x4, 3x3) (Lavin and Gray, 2016).

    A board is four tiles. Each becomes 36 numbers per channel, where the convolution is a plain
    product over channels: 144 of them for a board, instead of 576. The transforms take half a board
    at a time, which depends on five ranks. Separating them further saves nothing, since thinner
    products are bound by memory.

    The result has its squares outermost in memory, so that the next layer need not copy it.
    """
    to_points, filter_to_points, to_squares = _transforms()
    width = len(weight)
    filters = _onednn(filter_to_points, weight.permute(2, 3, 1, 0).reshape(9, -1).T)
    # Inputs come first in memory, which is the layout that oneDNN repacks fastest.
    filters = filters.view(36, width, width).mT
    squares, out = x.permute(2, 3, 0, 1).flatten(0, 1), x.new_empty(2, 32, len(x), width)
    n_parts = -(-len(x) // _BOARDS_AT_ONCE)
    for part, halves in zip(
        squares.tensor_split(n_parts, dim=1), out.tensor_split(n_parts, dim=2), strict=True
    ):
        for half, ranks in enumerate((part[:40], part[24:])):
            points = _onednn(to_points[half], ranks.flatten(1).T)
            for tiles, filter_there in zip(points.view(36, -1, width), filters, strict=True):
                tiles.copy_(linear(tiles, filter_there))
            result = _onednn(to_squares, points.T).view(32, -1, width)
            torch.addcmul(bias, result, gain, out=halves[half])
    return out.view(8, 8, -1, width).permute(2, 3, 0, 1)


@cache
def _transforms() -> tuple[Float[Tensor, "2 72 40"], Float[Tensor, "36 9"], Float[Tensor, "32 72"]]:
    def evaluation(n_terms: int) -> Tensor:
        """A polynomial's values at the points, and at infinity."""
        powers = torch.vander(torch.tensor(_POINTS).double(), n_terms, increasing=True)
        return torch.cat([powers, torch.eye(n_terms)[-1:]])

    def on_half_a_board(by_rank: Tensor, by_file: Tensor) -> Tensor:
        return einsum(by_rank, by_file, "p i, tile q j -> p q tile i j").reshape(72, -1).float()

    inward, outward = torch.zeros(2, 6, 10).double(), torch.zeros(2, 6, 8).double()
    for tile, start in enumerate((0, 4)):
        inward[tile, :, start : start + 6] = evaluation(6).inverse().T
        outward[tile, :, start : start + 4] = evaluation(4)
    inward = inward[..., 1:-1]
    halves = [on_half_a_board(ranks, inward) for ranks in (inward[0, :, :5], inward[1, :, 3:])]
    for_filters = torch.kron(evaluation(3), evaluation(3)).float()
    return torch.stack(halves), for_filters, on_half_a_board(evaluation(4), outward).T.contiguous()


def _convolve_one(
    x: Float[Tensor, "1 n_in 8 8"], weight: Float[Tensor, "n_out n_in 3 3"]
) -> Float[Tensor, "1 n_out 8 8"]:
    padded = F.pad(x[0].permute(1, 2, 0), (0, 0, 1, 1, 1, 1))
    windows = padded.unfold(0, 3, 1).unfold(1, 3, 1).permute(0, 1, 3, 4, 2).reshape(64, -1)
    # The weights come first: oneDNN repacks its second operand, which costs more than the product.
    product = _onednn(weight.permute(0, 2, 3, 1).flatten(1), windows.contiguous())
    return product.T.contiguous().view(1, 8, 8, -1).permute(0, 3, 1, 2)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # oneDNN has no fast kernel for a slice of a matrix, and ignores the strides of a bias.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    # Only with a third axis does torch transpose a matrix on all threads.
    x = x if x.is_contiguous() else x[None].contiguous()[0]
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _suits_onednn(tensor: Tensor) -> bool:
    in_fp32 = tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return tensor.is_cpu and in_fp32 and _is_plain(tensor)


def _is_plain(tensor: Tensor) -> bool:
    """Whether it is dense, outside of any `vmap` or `torch.func` transform, and has no tangent."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and torch.func.debug_unwrap(tensor) is tensor
        and not torch._C._functorch.is_legacy_batchedtensor(tensor)
        and forward_ad.unpack_dual(tensor).tangent is None
    )


def _need_gradients(tensors: tuple[Tensor, ...]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return device.type == "cpu" and native
