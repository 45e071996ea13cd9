"""The methods of `certify`, and how options and a run's own settings combine into certifiers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import certify
from certify.errors import InputError

if TYPE_CHECKING:
    from certify.certifier import Certifier
    from train.commands.inputs import Inputs


@dataclass(frozen=True)
class Method:
    """A row of the method table.

    Attributes:
        certifier: The class's name in `certify`.
        options: The options that it takes. The first has no default.
        inherits: What it takes over from a run that tracked another method with the same first option.
        named: Whether the class serves several methods, and must be told which.
    """

    certifier: str
    options: tuple[str, ...]
    inherits: tuple[str, ...]
    named: bool = False


_BOUNDS = ("eps", "objective", "target", "attack", "solver", "timeout", "workers", "seed")
_VOTES = ("sigma", "noise", "n", "alpha", "shared_noise", "batch_size", "precision", "compile", "seed")
METHODS = {name: Method("Verifier", _BOUNDS, ("eps",), named=True) for name in ("exact", "lp", "crown", "ibp")} | {
    "smoothing": Method("Smoothing", (*_VOTES, "n0", "radius", "two_sided"), ("sigma", "noise")),
    "predict": Method("Predict", _VOTES, ("sigma", "noise", "n", "alpha")),
}
OPTIONS = {option for method in METHODS.values() for option in method.options}


def check_options(names: list[str], given: dict[str, Any]) -> None:
    """Refuse an option that would have no effect."""
    for option in given:
        if not any(option in METHODS[name].options for name in names):
            takers = ", ".join(name for name, method in METHODS.items() if option in method.options)
            raise InputError(f"--{option} does not apply to {' or '.join(names)}; it is for --method {takers}")


def choose_certifiers(name: str | None, given: dict[str, Any], inputs: Inputs) -> list[Certifier]:
    """The named method, or else those that the run tracked and those that `--eps` or `--sigma` ask for."""
    names = [name] if name else list(dict.fromkeys(entry["method"] for entry in inputs.tracked))
    if unknown := set(names) - METHODS.keys():
        raise InputError(f"the run tracked {', '.join(sorted(unknown))}, which this version lacks; give --method")
    if not name:
        needs = {METHODS[name].options[0] for name in names}
        if "eps" not in needs and ("eps" in given or given.get("objective") == "radius"):
            names.append("exact")
        if "sigma" not in needs and "sigma" in given:
            names.append("smoothing")
    if not names:
        raise InputError("the model does not say what to certify; give --eps 0.1 (exact) or --sigma 0.25 (smoothing)")
    check_options(names, given)
    return [_build(name, given, inputs) for name in sorted(names, key=list(METHODS).index)]


def _build(name: str, given: dict[str, Any], inputs: Inputs) -> Certifier:
    method = METHODS[name]
    needed = method.options[0]
    settings: dict[str, Any] = {}
    if needed == "sigma" and inputs.sigma:
        settings |= {"sigma": inputs.sigma, "noise": inputs.noise or "gaussian"}
    for entry in sorted(inputs.tracked, key=lambda entry: entry["method"] == name):
        if needed in entry["settings"]:
            keys = method.options if entry["method"] == name else method.inherits
            settings |= {key: value for key, value in entry["settings"].items() if key in keys}
    if given.get("objective") == "radius":
        settings["eps"] = None  # here ε is the search's ceiling, which the run's ε was not meant as
    if given.get("two_sided"):
        settings.pop("radius", None)
    settings |= {key: value for key, value in given.items() if key in method.options}
    if needed not in settings:
        raise InputError(f"--method {name} needs --{needed}, which the model does not record; give it")
    return getattr(certify, method.certifier)(**settings, **({"method": name} if method.named else {}))


def check_norm(norm: str | None, certifiers: list[Certifier]) -> None:
    for certifier in certifiers:
        own = str(getattr(certifier, "norm", "inf"))
        if norm not in (None, own):
            raise InputError(
                f"--norm {norm} does not fit {certifier.method}, which certifies norm {own} here; norm inf is for "
                "--method exact, lp, crown or ibp, 2 for smoothing, and 1 for smoothing with --noise laplace or uniform"
            )


def facts_of(certifier: Certifier, inputs: Inputs) -> dict[str, Any]:
    """What the summary says of a method, beside its settings."""
    facts: dict[str, Any] = {"norm": str(getattr(certifier, "norm", "inf"))}
    if hasattr(certifier, "max_radius"):
        tracked = (entry.get("radii") or [] for entry in inputs.tracked if entry["method"] == certifier.method)
        facts |= {"max_radius": certifier.max_radius, "radii": sorted({r for radii in tracked for r in radii})}
    return facts


def noise_warning(certifier: Certifier, inputs: Inputs) -> str | None:
    settings = certifier.settings()
    if "sigma" not in settings or inputs.sigma is None:
        return None
    # The discretised Gaussian stands in for the Gaussian.
    kinds = {"gaussian" if noise in ("discrete", None) else noise for noise in (inputs.noise, settings["noise"])}
    if settings["sigma"] == inputs.sigma and len(kinds) == 1:
        return None
    return (
        f"warning: the network was trained with {inputs.noise} noise of σ = {inputs.sigma:g}, but is certified with "
        f"{settings['noise']} noise of σ = {settings['sigma']:g}; the certificates hold, but are likely to be weaker"
    )
