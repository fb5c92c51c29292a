"""Weights from and to PyTorch, Keras and ONNX, and whole models to ONNX."""

from nnlib.interop.keras_weights import from_keras
from nnlib.interop.onnx_export import to_onnx
from nnlib.interop.onnx_import import from_onnx
from nnlib.interop.torch_weights import from_torch, to_torch

__all__ = ["from_keras", "from_onnx", "from_torch", "to_onnx", "to_torch"]
