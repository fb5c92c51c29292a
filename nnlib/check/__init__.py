"""`python -m nnlib.check`: try each kernel on this machine, so that `"auto"` may take it."""
