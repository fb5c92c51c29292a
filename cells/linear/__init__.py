"""Recurrences that are linear in their state, so that steps need not run one after another."""
