"""Parameters and the calls that apply them."""
