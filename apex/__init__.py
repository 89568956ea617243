"""NVIDIA Apex's fused layers for Ascend NPUs, CPUs and GPUs."""

from apex import fused_dense, mla, normalization, optimizers, transformer

__version__ = "0.1"
__all__ = ["fused_dense", "mla", "normalization", "optimizers", "transformer"]
