"""Interval and linear bounds on a graph, for verifiers and training losses alike."""

TINY = 2.0**-700  # more than float64's underflow can take from a bound
