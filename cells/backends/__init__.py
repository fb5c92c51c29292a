"""The ways to run a recurrence. `choice.py` says what a back end provides, and picks one."""
