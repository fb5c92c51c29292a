"""Weights from and to PyTorch, Keras and ONNX."""
