"""Leela Chess Zero's file format, which Maia-1 uses too: a gzipped protobuf of 16-bit weights."""

import gzip
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory
from jaxtyping import Float
from torch import Tensor

_Fields = dict[int, tuple[str, str | list[str]]]


def _each(kind: str, first: int, *names: str) -> _Fields:
    return {number: (name, kind) for number, name in enumerate(names, first)}


def _pairs(first: int, *names: str) -> _Fields:
    """Each name is a weight or a gain, followed by its bias."""
    return _each("Layer", first, *(name + part for name in names for part in ("", "_bias")))


# The fields that are read or refused, by number. A list marks a repeated one.
_SCHEMA: dict[str, _Fields] = {
    "Layer": _each("float", 1, "low", "high") | {3: ("steps", "bytes"), 4: ("encoding", "int32")},
    "Conv": _each("Layer", 1, "weight", "bias", "mean", "variance", "gain", "offset"),
    "Excitation": _pairs(1, "squeeze", "excite"),
    "Residual": _each("Conv", 1, "first", "second") | {3: ("excitation", "Excitation")},
    "Smolgen": _each("Layer", 1, "compress") | _pairs(2, "hidden", "ln_hidden", "out", "ln_out"),
    "Attention": {
        **_pairs(1, "q", "k", "v", "out"),
        9: ("smolgen", "Smolgen"),
        **_each("bytes", 10, "relative_q", "relative_k", "relative_v"),
    },
    "MLP": _pairs(1, "up", "down"),
    "Encoder": {1: ("attn", "Attention"), 4: ("mlp", "MLP")} | _pairs(2, "ln1") | _pairs(5, "ln2"),
    "Policy": {
        **_pairs(1, "policy_embed", "from_square", "to_square"),
        7: ("promotion", "Layer"),
        8: ("policy_encoders", ["bytes"]),
    },
    "Policies": _pairs(1, "policy_embed") | _each("Policy", 3, "vanilla", "optimistic", "soft"),
    "Value": _pairs(1, "value_embed", "value_hidden", "value_head"),
    "Values": _each("Value", 1, "winner", "q", "st"),
    "Weights": {
        1: ("stem", "Conv"),
        2: ("blocks", ["Residual"]),
        3: ("policy_head", "Conv"),
        **_pairs(4, "policy_embed"),
        6: ("value_conv", "Conv"),
        **_pairs(7, "value_hidden", "value_head"),
        11: ("policy_hidden", "Conv"),
        **_pairs(13, "moves_left_hidden", "moves_left_head", "from_square", "to_square"),
        21: ("policy_encoders", ["bytes"]),
        22: ("promotion", "Layer"),
        **_pairs(25, "embed"),
        27: ("encoders", ["Encoder"]),
        28: ("n_heads", "uint32"),
        **_pairs(29, "value_embed", "moves_left_embed"),
        **_each("Layer", 33, "gain", "offset", "templates"),
        **_pairs(37, "preprocess", "ln_embed"),
        41: ("embed_mlp", "MLP"),
        **_pairs(42, "ln_embed_mlp"),
        44: ("values", "Values"),
        45: ("policies", "Policies"),
    },
    "Kind": {
        **_each("int32", 1, "input", "output", "network", "policy", "value", "moves_left"),
        **_each("int32", 7, "activation", "smolgen_activation", "mlp_activation", "embedding"),
    },
    "Format": {1: ("encoding", "int32"), 2: ("kind", "Kind")},
    "Net": {4: ("format", "Format"), 10: ("weights", "Weights")},
}


def is_gzipped(path: Path) -> bool:
    """Whether a path is a file that begins as lc0's do."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def read_net(path: Path) -> Any:
    """A file's `Net` message, whose fields have the names in `_SCHEMA`."""
    fault = f"{path} is cut off, or is not a .pb.gz file of Maia-1 or Leela"
    try:
        net = _net_type().FromString(gzip.decompress(path.read_bytes()))
    except (gzip.BadGzipFile, EOFError, zlib.error, message.DecodeError) as error:
        raise ValueError(f"{fault} ({error}). Fetch it again.") from error
    if not net.HasField("weights"):
        raise ValueError(f"{fault}: it has no weights. Fetch it again.")
    return net


def values(layer: Any) -> Float[Tensor, " n"]:
    """The numbers of a `Layer` message, in one row."""
    if layer.encoding > 1:
        raise ValueError(
            f"The file has tensors in lc0's encoding {layer.encoding}. Only 16-bit linear "
            "quantisation (encoding 1) can be read."
        )
    fractions = np.frombuffer(layer.steps, dtype="<u2") / 0xFFFF
    return torch.from_numpy(layer.low + fractions * (layer.high - layer.low)).float()


@cache
def _net_type() -> Any:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="lc0.proto")
    for name, fields in _SCHEMA.items():
        described = file.message_type.add(name=name)
        for number, (field_name, kind) in fields.items():
            field = described.field.add(name=field_name, number=number)
            if isinstance(kind, list):
                field.label, kind = field_type.LABEL_REPEATED, kind[0]
            if kind in _SCHEMA:
                field.type_name = kind
            else:
                field.type = field_type.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))
