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
        options: The options that it takes.
        needs: It cannot run without one of these.
        inherits: What it takes over from a run that tracked another method with the same `needs`.
    """

    certifier: str
    options: tuple[str, ...]
    needs: tuple[str, ...] = ()
    inherits: tuple[str, ...] = ()


_SIZES = ("eps", "brightness", "contrast")
_THREAT = (*_SIZES, "norm")
_BOUNDS = (*_THREAT, "objective", "target", "attack", "timeout", "seed", "arithmetic")
_LAST_STAGE = {
    "exact": ("solver", "trust_solver", "search", "workers"),
    "smt": ("workers",),
    "lp": ("solver", "workers"),
    "crown": (),
    "ibp": (),
}
_VOTES = ("sigma", "noise", "n", "alpha", "shared_noise", "batch_size", "precision", "compile", "seed")
METHODS = {name: Method("Verifier", _BOUNDS + own, _SIZES, _THREAT) for name, own in _LAST_STAGE.items()} | {
    "lipschitz": Method("Lipschitz", ("eps", "arithmetic")),
    "smoothing": Method("Smoothing", (*_VOTES, "n0", "radius", "two_sided"), ("sigma",), ("sigma", "noise")),
    "predict": Method("Predict", _VOTES, ("sigma",), ("sigma", "noise", "n", "alpha")),
}
OPTIONS = {option for method in METHODS.values() for option in method.options}
_IMPLIES = dict.fromkeys((*_SIZES, "objective"), "exact") | {"sigma": "smoothing"}


def _taken(option: str, names: list[str]) -> bool:
    return any(option in METHODS[name].options for name in names)


def check_options(names: list[str], given: dict[str, Any]) -> None:
    """Refuse an option that would have no effect."""
    for option in given:
        # Whatever the method, the norm is checked, and the seed chooses the samples.
        if option not in ("norm", "seed") and not _taken(option, names):
            takers = ", ".join(name for name, method in METHODS.items() if option in method.options)
            raise InputError(f"--{option} does not apply to {' or '.join(names)}; it is for --method {takers}")


def choose_certifiers(name: str | None, given: dict[str, Any], inputs: Inputs) -> list[Certifier]:
    """The named method, or else those that the run tracked and those that `--eps` or `--sigma` ask for."""
    names = [name] if name else list(dict.fromkeys(entry["method"] for entry in inputs.run.tracked))
    if unknown := set(names) - METHODS.keys():
        raise InputError(f"the run tracked {', '.join(sorted(unknown))}, which this version lacks; give --method")
    for option, implied in _IMPLIES.items():
        if not name and option in given and not _taken(option, names):
            names.append(implied)
    if not names:
        raise InputError("the model does not say what to certify; give --eps 0.1 (exact) or --sigma 0.25 (smoothing)")
    check_options(names, given)
    certifiers = [_build(name, given, inputs) for name in METHODS if name in names]
    for certifier in certifiers:
        if given.get("norm", own := norm_of(certifier)) != own:
            raise InputError(
                f"--norm {given['norm']} does not fit {certifier.method}, which certifies norm {own} here; give a "
                "--method: exact for inf or 1; crown or ibp for any; lipschitz or smoothing for 2; or smoothing with "
                "--noise laplace or uniform for 1"
            )
    return certifiers


def _inherited(name: str, inputs: Inputs) -> dict[str, Any]:
    """What the run says about a method: its training noise, then kindred methods' settings, then the method's own."""
    method, settings = METHODS[name], {}
    if "sigma" in method.needs and inputs.run.sigma:
        settings = {"sigma": inputs.run.sigma, "noise": inputs.run.noise}
    for entry in sorted(inputs.run.tracked, key=lambda entry: entry["method"] == name):
        if entry["method"] in METHODS and METHODS[entry["method"]].needs == method.needs:
            keys = method.options if entry["method"] == name else method.inherits
            settings |= {key: value for key, value in entry["settings"].items() if key in keys}
    settings.pop("trust_solver", None)  # only the command line can ask for that
    return {key: value for key, value in settings.items() if value is not None}


def _build(name: str, given: dict[str, Any], inputs: Inputs) -> Certifier:
    method, settings = METHODS[name], _inherited(name, inputs)
    given = {key: value for key, value in given.items() if key in method.options}
    searching = given.get("objective") == "radius"  # ε is then a ceiling, which the run's ε was not meant as
    stale = {"radius"} if given.get("two_sided") else set()
    if given.keys() & {"brightness", "contrast"} or given.get("norm") not in (None, settings.get("norm", "inf")):
        stale.update(_THREAT)
    elif searching or "eps" in given:
        stale.update(_SIZES)
    settings = {key: value for key, value in settings.items() if key not in stale} | given
    if method.needs and not searching and not settings.keys() & set(method.needs):
        raise InputError(f"--method {name} needs --{method.needs[0]}, which the model does not record for it; give it")
    if method.certifier == "Verifier":
        settings["method"] = name
    return getattr(certify, method.certifier)(**settings)


def norm_of(certifier: Certifier) -> str:
    return str(getattr(certifier, "norm", "inf"))


def facts_of(certifier: Certifier, inputs: Inputs) -> dict[str, Any]:
    """What the summary says of a method, beside its settings."""
    tracked = (entry.get("radii") or [] for entry in inputs.run.tracked if entry["method"] == certifier.method)
    facts = {
        "norm": norm_of(certifier),
        "max_radius": getattr(certifier, "max_radius", None),
        "radii": sorted({radius for radii in tracked for radius in radii}),
    }
    if hasattr(certifier, "constant"):
        facts["lipschitz_bound"] = certifier.constant(inputs.network, inputs.x)
    return facts


def noise_warning(certifier: Certifier, inputs: Inputs) -> str | None:
    settings = certifier.settings()
    if "sigma" not in settings or inputs.run.sigma is None:
        return None
    # The discretised Gaussian stands in for the Gaussian.
    kinds = {"gaussian" if noise in ("discrete", None) else noise for noise in (inputs.run.noise, settings["noise"])}
    if settings["sigma"] == inputs.run.sigma and len(kinds) == 1:
        return None
    return (
        f"warning: the network was trained with {inputs.run.noise} noise of σ = {inputs.run.sigma:g}, but is certified "
        f"with {settings['noise']} noise of σ = {settings['sigma']:g}; the certificates hold, but may be weaker"
    )
