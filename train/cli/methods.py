"""How options and a run's own settings combine into certifiers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from certlight.certify.errors import InputError
from certlight.certify.methods import methods
from certlight.certify.results.metrics import listed
from certlight.certify.settings import GEOMETRY

if TYPE_CHECKING:
    from certlight.certify.certifier import Certifier
    from certlight.train.cli.inputs import Inputs

_FUNCTION = ("output", "threshold")
_QUESTION = ("norm", *GEOMETRY, "patch", "change", "tolerance", "arithmetic", "range", "eps_scale", "mean", "std")


def _options(name: str) -> set[str]:
    return {each.name for each in methods()[name].options_of(name)}


def _taken(option: str, names: list[str]) -> bool:
    return any(option in _options(name) for name in names)


def check_options(names: list[str], given: dict[str, Any]) -> None:
    """Refuse an option that would have no effect."""
    for option in given:
        # Whatever the method, the norm is checked, and the seed chooses the samples.
        if option not in ("norm", "seed") and not _taken(option, names):
            takers = ", ".join(name for name in methods() if option in _options(name))
            raise InputError(f"--{option} does not apply to {' or '.join(names)}; it is for --method {takers}")


def choose_certifiers(name: str | None, given: dict[str, Any], inputs: Inputs) -> list[Certifier]:
    """The named method, or else those that the run tracked and those that `--eps` or `--sigma` ask for."""
    names = [name] if name else list(dict.fromkeys(entry["method"] for entry in inputs.run.tracked))
    if unknown := set(names) - methods().keys():
        raise InputError(f"the run tracked {', '.join(sorted(unknown))}, which this version lacks; give --method")
    for kind in () if name else dict.fromkeys(methods().values()):
        if any(option in given and not _taken(option, names) for option in kind.implied_by):
            names.append(kind.names[0])
    if not names:
        raise InputError("the model does not say what to certify; give --eps 0.1 (exact) or --sigma 0.25 (smoothing)")
    check_options(names, given)
    certifiers = [_build(name, given, inputs) for name in methods() if name in names]
    for certifier in certifiers:
        if given.get("norm", own := certifier.claimed_norm) != own:
            raise InputError(
                f"--norm {given['norm']} does not fit {certifier.method}, which certifies norm {own} here; give a "
                "--method: exact for inf or 1; crown or ibp for any; lipschitz or smoothing for 2; or smoothing with "
                "--noise laplace or uniform for 1"
            )
    return certifiers


def _tracked(name: str, inputs: Inputs) -> dict[str, Any]:
    """What the run says about a method: its training noise, under one callback's settings, which stay together.

    That is the method's first callback, or else the first of a kindred method.
    """
    kind = methods()[name]
    settings: dict[str, Any] = {}
    if kind.smoothed and inputs.run.sigma:
        settings = {"sigma": inputs.run.sigma, "noise": inputs.run.noise}
    if (deviations := inputs.run.trained_on.get("std")) is not None:  # the run's units, whatever it tracked
        settings["eps_scale"] = deviations.tolist()
    family = [other for other, each in methods().items() if each.needs[:1] == kind.needs[:1]]
    kindred = [entry for entry in inputs.run.tracked if entry["method"] in family]
    own = [entry["settings"] for entry in kindred if entry["method"] == name]
    if kindred:
        keys = _options(name) if own else (*kind.inherits, "range", "eps_scale")
        settings |= {key: value for key, value in (own[0] if own else kindred[0]["settings"]).items() if key in keys}
    # Callbacks that differ in nothing else that matters share their work.
    alike = [each for each in own if all(each.get(key) == own[0].get(key) for key in _QUESTION)]
    if len(alike) > 1 and settings.get("eps") is not None and not settings.keys() & GEOMETRY:
        settings["eps"] = sorted({eps for each in alike for eps in listed(each["eps"])})
    if settings.get("arithmetic") == "float32":  # the default covers that too, and what this device may do
        del settings["arithmetic"]
    # How the output is read belongs to the model, so it holds for every method.
    for entry in inputs.run.tracked[::-1] if not own else ():
        settings |= {key: value for key, value in entry["settings"].items() if key in _FUNCTION}
    return {key: value for key, value in settings.items() if value is not None}


def options_for(name: str, given: dict[str, Any], inputs: Inputs) -> dict[str, Any]:
    """What was given, over what the run tracked."""
    given = {key: value for key, value in given.items() if key in _options(name)}
    word = given.pop("eps_scale") if isinstance(given.get("eps_scale"), str) else None
    options = inputs.defaults | methods()[name].overridden(_tracked(name, inputs), given) | inputs.domain
    if word == "run" and "eps_scale" not in options:
        raise InputError(f"--eps_scale run needs a run that tracked {name} with an eps_scale; give the factors")
    return _with_categories_fixed(options | ({"eps_scale": None} if word == "none" else {}), inputs)


def _with_categories_fixed(options: dict[str, Any], inputs: Inputs) -> dict[str, Any]:
    """No distance moves a category: what lies between two of them is no row."""
    data = inputs.data
    if not data.get("categories") or "change" in options:
        return options
    import numpy as np

    scale = np.ravel(1.0 if options.get("eps_scale") is None else options["eps_scale"])
    if len(scale) not in (1, len(data["columns"])):
        raise InputError(f"--eps_scale has {len(scale)} factors for {len(data['columns'])} columns; give one for each")
    is_number = np.array([name not in data["categories"] for name in data["columns"]])
    return options | {"eps_scale": (scale * is_number).tolist()}


def inherited(name: str, given: dict[str, Any], inputs: Inputs) -> dict[str, Any]:
    """The settings of a method that come from the model's file, and not from the user."""
    options = options_for(name, given, inputs)
    return {key: options[key] for key in options.keys() & _tracked(name, inputs).keys() - given.keys()}


def check_reading(inputs: Inputs, options: dict[str, Any]) -> None:
    """A regression's outputs could pass for logits."""
    if inputs.run.is_regression and not options.keys() & {"tolerance", "threshold"}:
        raise InputError("the model is a regression, so it has no class to keep; give --tolerance, or a --threshold")


def _build(name: str, given: dict[str, Any], inputs: Inputs) -> Certifier:
    kind = methods()[name]
    options = options_for(name, given, inputs)
    if lacking := kind.lacks(options):
        raise InputError(f"--method {name} needs --{lacking}, which the model does not record for it; give it")
    check_reading(inputs, options)
    if "denoiser" in options.keys() - given.keys():
        from certlight.certify.smoothing.denoised import check_denoiser

        for entry in inputs.run.tracked:
            check_denoiser(entry["settings"])
    return kind.build(name, options)


def tracked_radii(method: str, inputs: Inputs) -> list[float]:
    tracked = (entry.get("radii") or [] for entry in inputs.run.tracked if entry["method"] == method)
    return sorted({radius for radii in tracked for radius in radii})
