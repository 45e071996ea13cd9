"""Interval and linear bounds on a graph, for verifiers and training losses alike."""
