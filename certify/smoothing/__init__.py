"""Randomized smoothing: certificates about the majority vote of a network under noise."""
