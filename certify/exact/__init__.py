"""The cascade of deterministic certification. Solver workers import this package: keep it free of torch."""
