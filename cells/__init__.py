"""Recurrences on plain arrays."""
