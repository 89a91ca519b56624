"""The specifications: plain float64 NumPy, which CPU arrays also run on. Each lies in its operator's folder."""

from ._operators.wkv7.reference import Gradients, vjp, wkv7

__all__ = ["Gradients", "vjp", "wkv7"]
