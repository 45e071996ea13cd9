"""The one graph that networks lower to, and its operations."""

TINY = 2.0**-700  # more than float64's underflow can take from a bound
