"""Runs a transformers model's linear layers and experts on tilehone.

model = tilehone.transformers.load("Qwen/Qwen3-30B-A3B-FP8")
print(model.tilehone_report)
"""

from ._convert import convert
from ._load import load
from ._modules import Experts, Linear
from ._report import Report

__all__ = ["Experts", "Linear", "Report", "convert", "load"]
