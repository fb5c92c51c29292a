"""What JAX needs to know about a recurrence, once for all back ends."""
