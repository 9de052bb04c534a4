"""Leela Chess Zero's attention networks, such as T82 and BT4, read from lc0's own files."""

from maialens_adapters.leela.config import LeelaConfig
from maialens_adapters.leela.model import HookedLeela, LeelaOutput

__all__ = ["HookedLeela", "LeelaConfig", "LeelaOutput"]
