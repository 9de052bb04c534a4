"""Reading a network in Leela Chess Zero's format: a gzipped protobuf of 16-bit weights."""

import gzip
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory
from jaxtyping import Float
from torch import Tensor

# The fields that are read, by number. A list marks a repeated one.
_SCHEMA: dict[str, dict[int, tuple[str, str | list[str]]]] = {
    "Layer": {1: ("low", "float"), 2: ("high", "float"), 3: ("steps", "bytes")},
    "Conv": {
        number: (name, "Layer")
        for number, name in enumerate(("weight", "bias", "mean", "variance", "gain", "offset"), 1)
    },
    "Excitation": {
        number: (name, "Layer") for number, name in enumerate(("w1", "b1", "w2", "b2"), 1)
    },
    "Residual": {1: ("first", "Conv"), 2: ("second", "Conv"), 3: ("excitation", "Excitation")},
    "Weights": {
        1: ("stem", "Conv"),
        2: ("blocks", ["Residual"]),
        11: ("policy_hidden", "Conv"),
        3: ("policy_head", "Conv"),
        6: ("value_conv", "Conv"),
        **{number: (name, "Layer") for number, name in enumerate(("w1", "b1", "w2", "b2"), 7)},
    },
    "Kind": {
        number: (name, "int32")
        for number, name in enumerate(("input", "output", "network", "policy", "value"), 1)
    },
    "Format": {2: ("kind", "Kind")},
    "Net": {4: ("format", "Format"), 10: ("weights", "Weights")},
}
# Classical input, win-draw-loss, squeeze-excitation, a convolutional policy.
_MAIA_KIND = (1, 2, 4, 2, 2)
_BATCH_NORM_EPSILON = 1e-5


def read_weights(path: Path) -> dict[str, Tensor]:
    """Flat tensors under `HookedMaia1`'s names, with BatchNorm folded into the convolutions."""
    try:
        net = _net_type().FromString(gzip.decompress(path.read_bytes()))
    except (gzip.BadGzipFile, EOFError, zlib.error, message.DecodeError) as error:
        raise ValueError(
            f"{path} is cut off, or is not a Maia-1 .pb.gz file ({error}). Fetch it again."
        ) from error
    if tuple(value for _, value in net.format.kind.ListFields()) != _MAIA_KIND:
        raise ValueError(f"{path} is not a network of Maia-1's kind: its input or heads differ.")
    weights = net.weights
    layers = {
        name: _folded(getattr(weights, name))
        for name in ("policy_hidden", "policy_head", "value_conv")
    }
    layers["cnn.stem"] = _folded(weights.stem)
    layers["value_hidden"], layers["value_head"] = _dense_pair(weights)
    for index, block in enumerate(weights.blocks):
        name = f"cnn.blocks.{index}"
        layers[f"{name}.first"], layers[f"{name}.second"] = (
            _folded(block.first),
            _folded(block.second),
        )
        layers[f"{name}.squeeze"], layers[f"{name}.excite"] = _dense_pair(block.excitation)
    return {
        f"{name}.{part}": tensor
        for name, pair in layers.items()
        for part, tensor in zip(("weight", "bias"), pair, strict=True)
    }


def _values(layer: Any) -> Float[Tensor, " n"]:
    fractions = np.frombuffer(layer.steps, dtype="<u2") / 0xFFFF
    return torch.from_numpy(layer.low + fractions * (layer.high - layer.low)).float()


def _dense_pair(owner: Any) -> list[tuple[Tensor, Tensor]]:
    return [(_values(owner.w1), _values(owner.b1)), (_values(owner.w2), _values(owner.b2))]


def _folded(conv: Any) -> tuple[Float[Tensor, " n"], Float[Tensor, " n_out"]]:
    def read(name: str, absent: float) -> Tensor:
        return _values(getattr(conv, name)) if getattr(conv, name).steps else torch.tensor(absent)

    scale = (
        read("gain", 1) / (read("variance", 1 - _BATCH_NORM_EPSILON) + _BATCH_NORM_EPSILON).sqrt()
    )
    bias = (read("bias", 0) - read("mean", 0)) * scale + read("offset", 0)
    return (_values(conv.weight).view(len(bias), -1) * scale[..., None]).flatten(), bias


def _net_type() -> Any:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="lc0.proto")
    for name, fields in _SCHEMA.items():
        described = file.message_type.add(name=name)
        for number, (field_name, kind) in fields.items():
            field = described.field.add(name=field_name, number=number)
            if isinstance(kind, list):
                field.label, field.type_name = field_type.LABEL_REPEATED, kind[0]
            elif kind in _SCHEMA:
                field.type_name = kind
            else:
                field.type = field_type.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))
