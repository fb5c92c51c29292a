"""Expressions, rewrites, structured tensors and state programs."""
