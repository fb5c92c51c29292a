"""The expression operators."""
