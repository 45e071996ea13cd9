"""What a local worker will need. The process from which workers are forked imports this, and touches no device."""

from importlib import import_module

from certlight.train.cli import importing

with importing():
    for name in ("distributed", "certlight.train.cli.identity", "certlight.certify.search.verifier"):
        import_module(name)
    import_module("certlight.certify.solvers.encoding")
