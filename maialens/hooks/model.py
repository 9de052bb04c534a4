"""The base of every hooked model, with the entry points of TransformerLens and SAE-Lens.

What a `run_with_*` method attaches belongs to that call alone: no other thread sees it, and no
interrupt can leave it behind. A misspelt name, a filter that matches nothing and a hook that never
fires are errors.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, overload

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.utilities import Slice, SliceInput

from maialens.hooks.attaching import ModelWithAttachments, SAEs, each_sae
from maialens.hooks.cache import Cache, CacheOptions
from maialens.hooks.call import Call, Hook
from maialens.hooks.contract import Inputs, Joiner
from maialens.hooks.forward_pass import Action
from maialens.hooks.gradients import Watcher
from maialens.hooks.names import HookName, NamesFilter
from maialens.hooks.point import Point
from maialens.hooks.post_norm import as_last_stream
from maialens.hooks.reading import Reading
from maialens.hooks.real_board import RealBoardTensor, marked, unmarked
from maialens.hooks.staged import BatchT, Device, OutputT
from maialens.hooks.torch_settings import with_gradients
from maialens.plumbing.memory import require_memory

ReturnType = Literal["output", "logits", "loss", "both"] | None


@dataclass(frozen=True)
class _Request:
    """Which part of a forward pass is wanted, and in what form: the arguments of `forward`."""

    start_at: HookName | None = None
    activation: Tensor | None = None
    stop_at: HookName | None = None
    stop_at_layer: int | None = None
    return_type: ReturnType = "output"

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> Self:
        if "start_at_layer" in options:
            raise TypeError(
                "A run needs its positions even when it starts late, so there is no "
                "start_at_layer. Use model(positions, start_at=('resid_pre', n), activation=x)."
            )
        return cls(**{f.name: options.pop(f.name) for f in fields(cls) if f.name in options})


class HookedModel(ModelWithAttachments[BatchT, OutputT]):
    """A network with hook points, at which activations can be read, edited, or given to an SAE."""

    cache_type: ClassVar[type[Cache]] = Cache

    def forward(self, inputs: Inputs, **options: object) -> Any:
        """Run the model, or a part of it. Over a stop and a start, each hook acts once.

        Args:
            inputs: The positions to run.
            **options: Those of `to_tokens`, such as `elo=1500`, and the following.
                `stop_at` returns the activation that arrives at a hook point, before its hooks.
                `stop_at_layer` returns the residual stream after so many transformer blocks.
                `start_at` skips everything before a hook point, and feeds it `activation`.
                `return_type` is `"logits"` for the raw logits as a tensor, `"loss"` for the mean
                cross-entropy of the moves that were played, `"both"`, or `None` for nothing.

        Returns:
            The model's output, unless an option asks for something else.
        """
        request = _Request.taken_from(options)
        return self._run(self.new_call(), self.to_tokens(inputs, **options), request)

    if TYPE_CHECKING:

        @overload
        def __call__(self, inputs: Inputs, *, stop_at: HookName, **options: Any) -> Tensor: ...
        @overload
        def __call__(self, inputs: Inputs, **options: Any) -> OutputT: ...
        def __call__(self, inputs: Inputs, **options: Any) -> Any: ...

    def run_with_hooks(  # type: ignore[override]
        self,
        inputs: Inputs,
        fwd_hooks: Sequence[Hook] = (),
        bwd_hooks: Sequence[Hook] = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
        **options: object,
    ) -> OutputT:
        """Run the model once with some hooks.

        Args:
            inputs: The positions to run.
            fwd_hooks: Edits, or pairs of a hook name and a function `fn(activation, hook)`.
            bwd_hooks: Such pairs for gradients. They need `reset_hooks_end=False`.
            reset_hooks_end: Pass `False` to leave the hooks on the model afterwards.
            clear_contexts: Whether to empty every hook point's `ctx` afterwards.
            **options: Those of `forward`, and of `run_with_saes`.

        Returns:
            What `forward` returns.
        """
        if not reset_hooks_end:
            with self.hooks(fwd_hooks, bwd_hooks, reset_hooks_end, clear_contexts):
                return self.run_with_hooks(inputs, **options)  # type: ignore[arg-type]
        if bwd_hooks:
            raise ValueError(
                "Backward hooks would be gone before any backward pass. Use "
                "`with model.hooks(bwd_hooks=...)`, or run_with_cache(incl_bwd=True, metric=...)."
            )
        call, hooked = self._call_with(fwd_hooks, options)
        request = _Request.taken_from(options)
        output = self._run(call, self.to_tokens(inputs, **options), request, must_fire=hooked)
        if clear_contexts:
            self.clear_contexts()
        return output

    def run_with_cache(  # type: ignore[override]
        self,
        inputs: Inputs,
        names_filter: NamesFilter = None,
        *,
        fwd_hooks: Sequence[Hook] = (),
        device: Device = None,
        remove_batch_dim: bool = False,
        pos_slice: Slice | SliceInput = None,
        incl_bwd: bool = False,
        metric: Callable[[OutputT], Tensor] | None = None,
        return_cache_object: bool = True,
        **options: object,
    ) -> tuple[OutputT, Cache]:
        """Run the model once, and keep its activations as they are after any hooks.

        Args:
            inputs: The positions to run.
            names_filter: A hook name, a list of them, or a function that picks names. By default
                everything is kept but the copies of the stream that heads and MLPs read.
            fwd_hooks: Edits or other hooks for this run.
            device: Where to keep the activations. By default they stay on the model's device.
            remove_batch_dim: For a single position, whether to drop the batch's axis.
            pos_slice: Which tokens to keep, at the hook points that have tokens.
            incl_bwd: Whether to keep gradients too, as `<hook name>_grad`.
            metric: With `incl_bwd`, a function of the output, whose sum is differentiated.
            return_cache_object: Pass `False` for a plain dict.
            **options: Those of `forward`, and of `run_with_saes`.

        Returns:
            What `forward` returns, and the cache.
        """
        if incl_bwd != (metric is not None):
            raise ValueError("incl_bwd=True and metric= go together: a gradient is of a number.")
        call, hooked = self._call_with(fwd_hooks, options)
        request, wanted = _Request.taken_from(options), call.select(names_filter)
        batch, keeping = self.to_tokens(inputs, **options), CacheOptions(device, pos_slice)
        per_row = sum(math.prod(point.shape(batch.n_tokens)) for point in wanted)
        if incl_bwd:
            # The backward pass needs every activation, of all the chunks.
            per_row = 2 * per_row + self.activation_sizes(batch.n_tokens)[1]
        require_memory(
            len(batch) * per_row * self.dtype.itemsize,
            f"A cache of {len(wanted)} hook points for {len(batch):,} positions",
            "Name fewer with names_filter=, or run the positions in batches.",
            torch.device(device or self.device),
        )
        recorded, watcher = Joiner(len(batch)), Watcher()

        def record(activation: Tensor, point: Point) -> Tensor:
            recorded.add({point.name: keeping.copy(activation, point)})
            return watcher(activation, point) if incl_bwd else activation

        # Only names that were spelt out must all be reached by a partial run.
        spelt_out = wanted if names_filter is not None and not callable(names_filter) else []
        with with_gradients() if incl_bwd else nullcontext():
            readers = dict.fromkeys(wanted, record)
            output = self._run(call, batch, request, [*hooked, *spelt_out], readers)
            kept = recorded.whole() or _never_reached(wanted)
            if metric is not None:
                gradients = watcher.gradients(metric, output).items()
                kept |= {f"{point.name}_grad": keeping.copy(x, point) for point, x in gradients}
                output = output.detach()
        cache = self.cache_type(kept, self, batch)
        cache.is_edited = bool(call.hooks or call.splices or request.activation is not None)
        cache = cache.remove_batch_dim() if remove_batch_dim else cache
        return output, cache if return_cache_object else cache.cache_dict  # type: ignore[return-value]

    def run_with_saes(
        self,
        inputs: Inputs,
        saes: SAEs,
        *,
        use_error_term: bool | None = None,
        reset_saes_end: bool = True,
        allow_other_model: bool = False,
        **options: object,
    ) -> OutputT:
        """Run the model once with SAEs spliced in.

        Args:
            inputs: The positions to run.
            saes: An SAE or a transcoder, or several.
            use_error_term: As for `add_sae`.
            reset_saes_end: Pass `False` to leave the SAEs on the model afterwards.
            allow_other_model: Whether to accept an SAE that was trained on other weights.
            **options: Those of `forward`.

        Returns:
            What `forward` returns.
        """
        options |= {"use_error_term": use_error_term, "reset_saes_end": reset_saes_end}
        options |= {"saes": saes, "allow_other_model": allow_other_model}
        return self.run_with_hooks(inputs, **options)  # type: ignore[arg-type]

    def run_with_hooks_with_saes(self, inputs: Inputs, saes: SAEs, **options: object) -> OutputT:
        """Run the model once with SAEs and hooks, which may be at the SAEs' own hook points.

        Args:
            inputs: The positions to run.
            saes: An SAE or a transcoder, or several.
            **options: Those of `run_with_hooks` and of `run_with_saes`.

        Returns:
            What `forward` returns.
        """
        return self.run_with_hooks(inputs, saes=saes, **options)  # type: ignore[arg-type]

    def run_with_cache_with_saes(
        self, inputs: Inputs, saes: SAEs, **options: object
    ) -> tuple[OutputT, Cache]:
        """Run the model once with SAEs, and keep its activations and theirs.

        Args:
            inputs: The positions to run.
            saes: An SAE or a transcoder, or several.
            **options: Those of `run_with_cache` and of `run_with_saes`.

        Returns:
            What `forward` returns, and the cache.
        """
        return self.run_with_cache(inputs, saes=saes, **options)  # type: ignore[arg-type]

    def read_out(
        self, inputs: Inputs, stream: Float[Tensor, "batch ..."], hook: HookName | None = None
    ) -> OutputT:
        """Finish a run from any residual stream, as the logit lens does.

        Args:
            inputs: The positions that the stream is of.
            stream: What to take for the last residual stream, after its hooks and any SAE.
            hook: The residual stream that it comes from, by default the last. In a post-norm
                network, it then passes through the later norms, without their biases.

        Returns:
            The model's output.
        """
        last = self.residual_streams[-1]
        if (point := self.point(hook or last)).name not in self.residual_streams:
            raise ValueError(f"{point.name} is not one of {', '.join(self.residual_streams)}.")
        stream = as_last_stream(self, point, stream)
        call = self.new_call().without_anything_at(self.point(last))
        return self._run(call, self.to_tokens(inputs), _Request(last, stream))

    def to_real_board(self, tensor: Tensor, positions: Inputs, hook: HookName) -> Tensor:
        """Turn a tensor from the mover's side, as the network holds it, to the real board.

        Args:
            tensor: An activation or a gradient, as a cache has it. It may also be computed from
                one, such as an SAE's features, as long as its squares stay where they were.
            positions: The positions that it is of.
            hook: The hook point that it is from, which says where its squares are.

        Returns:
            A tensor of the same shape, whose squares run from a1 to h8 of the real board.

        >>> planes = model.run_with_cache(positions, "hook_board")[1]["hook_board"]
        >>> kings = model.to_real_board(planes, positions, "hook_board")[:, 5].flatten(1).argmax(1)
        >>> kings.tolist() == [board.king(board.turn) for board in positions.boards]
        True
        """
        if isinstance(tensor, RealBoardTensor):
            raise ValueError("This tensor is on the real board already.")
        return marked(self._turned(Reading.by_axis, tensor, positions, hook))

    def from_real_board(self, tensor: Tensor, positions: Inputs, hook: HookName) -> Tensor:
        """Turn a tensor from the real board to the mover's side, to put it into the network.

        Args:
            tensor: A tensor such as `to_real_board` gives.
            positions: The positions that it is of.
            hook: The hook point that it is for, which says where its squares are.

        Returns:
            A tensor of the same shape, with its squares as the network holds them.
        """
        return self._turned(Reading.as_in_network, unmarked(tensor), positions, hook)

    def _turned(
        self, turn: Callable[..., Tensor], tensor: Tensor, positions: Inputs, hook: HookName
    ) -> Tensor:
        batch, point = self.to_tokens(positions), self.point(hook)
        if not point.has_squares:
            raise ValueError(f"{point.name} has no squares to turn.")
        shape = (len(batch), *point.shape(batch.n_tokens))
        names = (name for name, axis in point.axes.items() if axis.squares)
        dims = [0, *(dim for name in names for dim in point.dimensions_of(name))]
        if tensor.ndim <= dims[-1] or any(tensor.shape[dim] != shape[dim] for dim in dims):
            raise ValueError(
                f"For these positions {point.name} has shape {shape}, and this tensor of shape "
                f"{tuple(tensor.shape)} does not have its positions and squares in the same places."
            )
        return turn(Reading(point), tensor, batch).reshape(tensor.shape)

    def _logits(self, output: OutputT) -> Tensor:
        return output.policy_logits

    def _loss(self, output: OutputT, batch: BatchT) -> Float[Tensor, ""]:
        raise NotImplementedError

    def _call_with(
        self, hooks: Sequence[Hook], options: dict[str, Any]
    ) -> tuple[Call, list[Point]]:
        """A call with these hooks and the SAEs among the options, and the hooks' points."""
        saes, use_error_term = options.pop("saes", ()), options.pop("use_error_term", None)
        allow_other_model, call = options.pop("allow_other_model", False), self.new_call()
        for sae in each_sae(saes):
            call = call.with_sae(sae, use_error_term, allow_other_model)
        if not options.pop("reset_saes_end", True):
            self._attach(call)
        hooked = call.with_hooks(hooks)
        return hooked, [point for point, _ in hooked.hooks_since(call)]

    def _run(
        self,
        call: Call,
        batch: BatchT,
        request: _Request,
        must_fire: Collection[Point] = (),
        readers: Mapping[Point, Action] | None = None,
    ) -> Any:
        if request.return_type not in ("output", "logits", "loss", "both", None):
            raise ValueError(f"return_type={request.return_type!r} is not one of {ReturnType}.")
        stages, given, silent = self._stages_for(call, batch, request), readers or {}, {*must_fire}

        def read(activation: Tensor, point: Point) -> Tensor:
            silent.discard(point)
            return given[point](activation, point) if point in given else activation

        if isinstance(request.activation, RealBoardTensor) and batch.is_mirrored:
            raise ValueError("This activation is on the real board. See model.from_real_board.")
        x = None if request.activation is None else request.activation.to(self.device, self.dtype)
        # With its error term an SAE only carries feature edits, which count as hooks at its point.
        carriers = [splice for splice in call.splices if splice.use_error_term]
        reading = dict.fromkeys([*must_fire, *given], read)
        output = call.run(batch, stages, x, reading, read_after=carriers)
        if silent:
            _never_reached(silent)
        if request.return_type == "output" or stages.stop is not None:
            return output
        if request.return_type in ("logits", None):
            return request.return_type and self._logits(output)
        loss = self._loss(output, batch)
        return loss if request.return_type == "loss" else (self._logits(output), loss)

    def _stages_for(self, call: Call, batch: BatchT, request: _Request) -> slice:
        if (request.start_at is None) != (request.activation is None):
            raise ValueError("start_at and activation go together: where to resume, and with what.")
        start = stop = None
        if request.start_at is not None and request.activation is not None:
            point = call.point(request.start_at)
            axes = dict(
                zip(
                    ["batch", *point.sizes], [len(batch), *point.shape(batch.n_tokens)], strict=True
                )
            )
            if request.activation.shape != tuple(axes.values()):
                raise ValueError(
                    f"{point.name} takes a tensor {axes}, not {tuple(request.activation.shape)}."
                )
            start = call.stage_of(point, batch)
        if request.stop_at is not None:
            stop = call.stage_of(call.point(request.stop_at), batch)
        if (n_blocks := request.stop_at_layer) is not None:
            if stop is not None:
                raise ValueError("Give stop_at or stop_at_layer, not both.")
            n_blocks += self.cfg.n_layers if n_blocks < 0 else 0
            stream = ("resid_post", n_blocks - 1) if n_blocks > 0 else ("resid_pre", 0)
            stop = call.stage_of(call.point(stream), batch) + (n_blocks > 0)
        if start is not None and stop is not None and stop < start:
            raise ValueError(f"The stop comes before start_at={request.start_at!r}.")
        return slice(start, stop)


def _never_reached(points: Collection[Point]) -> Any:
    raise ValueError(
        f"The run never reached {', '.join(sorted(point.name for point in points))}. start_at "
        "skips everything before its hook point, and stop_at ends the run just before its own."
    )
