"""A model whose forward pass is a chain of stages, which can stop and resume."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, overload

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import HookedRootModule

from maialens.hooks import names
from maialens.hooks.contract import Batch, Output
from maialens.hooks.names import HookName
from maialens.hooks.point import Point, has_hooks

BatchT = TypeVar("BatchT", bound=Batch)
OutputT = TypeVar("OutputT", bound=Output)

Stage = Callable[[Tensor], Any]
"""A `Point`, or the work between two of them. The last stage gives the model's output."""


Precision = Literal["fp32", "bf16"]


def default_device(device: str | torch.device | None) -> torch.device:
    return torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))


def fingerprint_of(module: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(module.state_dict().items()):
        if tensor.is_floating_point():
            digest.update(tensor.to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()[:16]


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """By default cuDNN rounds fp32 to 10 bits, which would drown many of the effects measured."""
    settings: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


class StagedModel(HookedRootModule, Generic[BatchT, OutputT]):
    """A subclass defines its hook points in the order in which they fire, has a `cfg` with
    `n_layers`, and gives `to_tokens`, `first_activation` and `stages`."""

    cfg: Any
    hook_dict: dict[str, Point]  # type: ignore[assignment]
    name: str = "unnamed"
    batch_size: int = 256
    """How many rows run at once, wherever the library is free to choose."""
    precision: Precision = "fp32"
    """Of products and convolutions. The weights stay as they are, and so does the fingerprint."""

    def to_tokens(self, inputs: Any, *args: Any, **options: Any) -> BatchT:
        """The inputs, encoded and on the model's device. A batch passes through."""
        raise NotImplementedError

    def first_activation(self, batch: BatchT) -> Tensor:
        """What enters the first stage."""
        raise NotImplementedError

    def stages(self, batch: BatchT) -> Sequence[Stage]:
        """The forward pass for this batch."""
        raise NotImplementedError

    def forward(
        self,
        inputs: Any,
        *,
        start_at: HookName | None = None,
        activation: Float[Tensor, "batch ..."] | None = None,
        stop_at: HookName | None = None,
        **options: Any,
    ) -> Any:
        """Run the model, or a part of it. Over a stop and a start, each hook acts once.

        Args:
            stop_at: Return the activation that arrives at this hook point, before its hooks run.
            start_at: Skip everything before this hook point, and feed it `activation`.
            options: Passed to `to_tokens`, such as `elo=1500`.
        """
        batch = self.to_tokens(inputs, **options)
        if (start_at is None) != (activation is None):
            raise ValueError("start_at and activation go together: where to resume, and with what.")
        if start_at and activation is not None:
            self._check_resumable(self.point(start_at), activation, batch)
        span = self._span(batch, start_at, stop_at)

        def run(rows: slice) -> Any:
            part = batch[rows]
            x = self.first_activation(part) if activation is None else activation[rows]
            x = x.to(self.device, self.dtype) if x.is_floating_point() else x
            return self._through(self.stages(part)[span], x)

        first, *rest = (run(rows) for rows in self.row_slices(len(batch)))
        if not rest:
            return first
        return (torch.cat if isinstance(first, Tensor) else type(first).concat)([first, *rest])

    if TYPE_CHECKING:

        @overload
        def __call__(self, inputs: Any, *, stop_at: HookName, **kwargs: Any) -> Tensor: ...
        @overload
        def __call__(self, inputs: Any, **kwargs: Any) -> OutputT: ...
        def __call__(self, inputs: Any, **kwargs: Any) -> Any: ...

    def point(self, name: HookName) -> Point:
        """A hook point by its full or short name."""
        # Sweeps ask many times for each cell, and `cfg` is built on demand.
        if isinstance(name, str) and name in self.hook_dict:
            return self.hook_dict[name]
        return self.hook_dict[names.resolve(name, self.hook_dict, self.cfg.n_layers)]

    def cuts(self, batch: BatchT) -> dict[str, int]:
        """The hook points through which everything flows, and their places among the stages."""
        return {
            stage.name: i for i, stage in enumerate(self.stages(batch)) if isinstance(stage, Point)
        }

    @property
    def residual_streams(self) -> list[str]:
        """The hook points that could stand in for the last of them, in order."""
        raise NotImplementedError

    def read_out(self, inputs: Any, stream: Float[Tensor, "batch ..."]) -> OutputT:
        """The output if `stream` were the last residual stream, after its hooks."""
        batch, last = self.to_tokens(inputs), self.residual_streams[-1]
        self._check_resumable(self.point(last), stream, batch)
        x, splice = stream.to(self.device, self.dtype), self.point(last).splice
        return self._through(
            self.stages(batch)[self.cuts(batch)[last] + 1 :], splice(x) if splice else x
        )

    def place_of(self, name: str) -> int:
        """Where a hook point comes in a run. An SAE's come where the SAE is, or would be."""
        return list(self.hook_dict).index(self.point(name.split(".hook_sae_")[0]).name)

    @property
    def is_observed(self) -> bool:
        """Whether there is a hook anywhere."""
        return any(map(has_hooks, self.mod_dict.values()))

    def row_slices(self, n_rows: int) -> list[slice]:
        """A batch in bounded pieces; but whole for hooks, which may hold a value per row."""
        size = n_rows if n_rows <= self.batch_size or self.is_observed else self.batch_size
        return [slice(start, start + size) for start in range(0, n_rows, size)]

    def train(self, mode: bool = True) -> Self:
        """BatchNorm stays frozen, so that no answer depends on the rest of its batch."""
        super().train(False)
        self.training = mode
        return self

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    @property
    def fingerprint(self) -> str:
        """A hash of the weights as they are now."""
        return fingerprint_of(self)

    def check_fingerprint(self, fingerprint: str | None, what: str) -> None:
        if fingerprint is not None and fingerprint != self.fingerprint:
            raise ValueError(
                f"{what} was made on a model with other weights ({fingerprint}) than "
                f"{self.name} ({self.fingerprint}), so its directions mean nothing here. "
                "If that is intended, pass allow_other_model=True where a call takes it, or set "
                "sae.cfg.metadata.model_fingerprint = None."
            )

    def arithmetic(self, precision: Precision) -> AbstractContextManager[Any]:
        """A block that runs at this precision, if the model's own is not fp32."""
        if self.precision == "fp32":
            return nullcontext()
        if self.precision != "bf16":
            raise ValueError(f"precision={self.precision!r} is neither 'fp32' nor 'bf16'.")
        return torch.autocast(self.device.type, torch.bfloat16, enabled=precision == "bf16")

    def _through(self, stages: Sequence[Stage], x: Tensor) -> Any:
        with exact_convolutions() if x.is_cuda else nullcontext(), self.arithmetic(self.precision):
            for stage in stages:
                x = stage(x)
        return x

    def _span(self, batch: BatchT, start_at: HookName | None, stop_at: HookName | None) -> slice:
        if not (start_at or stop_at):
            return slice(None)
        cuts = self.cuts(batch)

        def place(name: HookName) -> int:
            if (full_name := self.point(name).name) not in cuts:
                raise ValueError(
                    f"A run cannot be cut at {full_name}, since other paths go around it. "
                    f"It can at: {', '.join(cuts)}."
                )
            return cuts[full_name]

        if start_at and stop_at and place(stop_at) < place(start_at):
            raise ValueError(f"stop_at={stop_at!r} comes before start_at={start_at!r}.")
        return slice(place(start_at) if start_at else None, place(stop_at) if stop_at else None)

    def _check_resumable(self, point: Point, activation: Tensor, batch: BatchT) -> None:
        axes = {"batch": len(batch), **point.sizes_for(batch.n_tokens)}
        if activation.shape != tuple(axes.values()):
            raise ValueError(f"{point.name} takes a tensor {axes}, not {tuple(activation.shape)}.")
