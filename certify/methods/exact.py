"""The cascade's methods, for the network itself."""

from dataclasses import KW_ONLY, dataclass, field
from importlib.util import find_spec
from typing import Any, Literal, get_args

from certlight.certify.errors import InputError
from certlight.certify.moves import moves_of
from certlight.certify.settings import (
    GEOMETRY,
    HIDDEN,
    PIXELS,
    RARE,
    UNRECORDED,
    AskedArithmetic,
    Radii,
    Settings,
    Span,
    around,
    check_choice,
    check_positive,
    geometric_ranges,
    whole,
)

Method = Literal["exact", "smt", "lp", "crown", "ibp"]
Search = Literal["auto", "milp", "branching"]
Solver = Literal["cbc", "highs"]
Objective = Literal["decide", "margin", "radius"]
Norm = Literal["inf", "2", "1"]

_UNABLE: dict[str, tuple[Method, ...]] = {"2": ("lp", "smt"), "1": ("smt",)}
_SIZES = ("eps", *GEOMETRY, "patch", "change")


@dataclass(kw_only=True, eq=False)
class SearchSettings:
    """The search of the methods exact, smt, lp, crown and ibp

    Attributes:
        method: The last resort: the MILP together with branching; z3, which computes in exact rationals and is
            believed; the triangle LP; CROWN with optimised slopes; or intervals.
        arithmetic: What a certificate covers: every float32 run, with its sums in any order; those and TF32 too; or
            only real numbers. auto is tf32 where the device and torch's flags allow that, and else float32.
        search: What exact does with the samples that bounds leave open; auto chooses for each.
        solver: For the LP and the MILP.
        trust_solver: Accept a MILP solver's unconfirmed verdict where the proof is slow. Records say so.
        attack: Look for counterexamples by gradient descent first.
        timeout: Seconds for each sample and ε, or for a whole search for a radius.
        workers: Solver processes; by default one for each core that falls to this process.
        budget: Seconds for a whole call. After that, samples get only interval bounds, and half a second later none.
        seed: For all that is drawn: a subset of the samples, the attack's starts and smoothing's noise.
    """

    method: Method = field(default="exact", metadata=HIDDEN)
    arithmetic: AskedArithmetic = "auto"
    search: Search = field(default="auto", metadata={"methods": ["exact"]})
    solver: Solver = field(default="cbc", metadata={"methods": ["exact", "lp"]})
    trust_solver: bool = field(default=False, metadata={"methods": ["exact"]})
    attack: bool = True
    timeout: float = 60.0
    workers: int | None = field(default=None, metadata=UNRECORDED | {"methods": ["exact", "smt", "lp"]})
    budget: float | None = field(default=None, metadata=UNRECORDED | HIDDEN)
    seed: int = field(default=0, metadata={"words": "index"})

    def __post_init__(self) -> None:
        for name, choices in (("method", Method), ("search", Search), ("solver", Solver)):
            check_choice(name, getattr(self, name), choices)
        check_choice("arithmetic", self.arithmetic, AskedArithmetic)
        if self.timeout is None:
            raise InputError("timeout is a number of seconds; leave it out for 60")
        for name in ("timeout", "workers", "budget"):
            check_positive(name, getattr(self, name))
        if not isinstance(self.trust_solver, bool):  # or "false" would turn it on
            raise InputError(f"trust_solver must be true or false, not {self.trust_solver!r}")
        if self.method == "smt" and not find_spec("z3"):
            raise InputError("the method smt needs z3; run `pip install z3-solver`, or install certlight's extra smt")


@dataclass(eq=False)
class ExactSettings(SearchSettings, Settings):
    """The question of the methods exact, smt, lp, crown and ibp

    Attributes:
        eps: The ball's radius, such as 0.1 or 2/255. With several, the verdict speaks of the largest. For the objective
            radius it is where the search ends.
        norm: Of the ball. lp takes inf and 1, and smt takes inf. Lipschitz and each noise have their own.
        brightness: In place of eps, the range of b in clip(c·x + b), such as -0.2 0.2.
        contrast: The range of c, such as 0.8 1.2.
        rotate: The range of an angle in degrees anticlockwise, such as -30 30. It composes with shift, scale,
            brightness and contrast, and with one eps on top.
        shift: The range of a move in pixels, to the right and down alike, such as -2 2.
        scale: The range of a factor on the image's size, such as 0.9 1.1.
        patch: In place of eps, the side of a square that may lie anywhere and hold anything.
        change: In place of eps, what may change in a table's row, such as income=5% debt=500 job=any. All else is
            fixed. From Python, it is a list with an entry for each input, such as ["5%", 500, 0].
        tolerance: For regression, in place of a class: every output stays within this of its value at the sample.
        objective: Stop at the margin's sign, find the least margin, or find the least distortion that breaks a sample.
        target: For the objective margin, the one class that it is against. The verdict covers all classes.
    """

    eps: Radii = field(default=None, metadata={"words": "radii"})
    _: KW_ONLY
    norm: str | int = field(default="inf", metadata={"choices": get_args(Norm)})
    brightness: Span = field(default=None, metadata=RARE | {"words": "span"})
    contrast: Span = field(default=None, metadata=RARE | {"words": "span"})
    rotate: Span = field(default=None, metadata=RARE | {"words": "span"})
    shift: Span = field(default=None, metadata=RARE | {"words": "span"})
    scale: Span = field(default=None, metadata=RARE | {"words": "span"})
    patch: int | None = field(default=None, metadata=RARE)
    change: Any = field(default=None, metadata=RARE | {"words": "moves"})
    tolerance: float | None = field(default=None, metadata=RARE)
    objective: Objective = "decide"
    target: int | None = field(default=None, metadata={"words": "index"})

    names = get_args(Method)
    implementation = "certlight.certify.search.verifier.Verifier"
    needs, implied_by, inherits = _SIZES, (*_SIZES, "objective"), (*_SIZES, "norm", "tolerance")
    default_norm, staged = "inf", True
    refutes = True

    def __post_init__(self) -> None:
        Settings.__post_init__(self)
        SearchSettings.__post_init__(self)
        self.norm = str(self.norm)
        check_choice("norm", self.norm, Norm)
        check_choice("objective", self.objective, Objective)
        check_positive("tolerance", self.tolerance)
        if self.method in (unable := _UNABLE.get(self.norm, ())):
            others = " or ".join(name for name in get_args(Method) if name not in unable)
            also = ", lipschitz or smoothing" * (self.norm == "2")
            raise InputError(f"the method {self.method} cannot express norm {self.norm}; use {others}{also}")
        if self.norm == "2" and self.method == "exact" and self.search == "milp":
            raise InputError("the MILP cannot express norm 2; use the search auto or branching")
        if self.method == "smt" and self.objective != "decide":
            raise InputError("the method smt takes only the objective decide")
        if self.target is not None and (self.objective != "margin" or self.target < 0 or self.tolerance):
            raise InputError("target must be a class number, and goes with the objective margin")
        self.warps = any(ends is not None for ends in (self.rotate, self.shift, self.scale))
        self.relights = self.brightness is not None or self.contrast is not None
        self.has_radius = not (self.warps or self.relights or self.patch is not None or self.change is not None)
        if self.change is not None:
            self._check_change()
        elif self.warps or self.patch is not None:
            self._check_pictures()
        elif self.relights:
            self._check_lighting()

    def _check_change(self) -> None:
        others = [name for name in (*_SIZES, "eps_scale") if name != "change" and getattr(self, name) is not None]
        if others or self.norm != "inf" or self.objective == "radius":
            other = next(iter(others), "a norm or the objective radius")
            raise InputError(f"change says how far each input moves, so it goes without {other}")
        self.change = [move.recorded() for move in moves_of(self.change)]

    def _check_pictures(self) -> None:
        if self.eps_scale is not None or self.norm != "inf" or self.objective != "decide":
            raise InputError("rotate, shift, scale and patch go without eps_scale, norm and objective")
        if self.patch is not None:
            if self.warps or self.relights or self.eps is not None:
                raise InputError("patch goes without eps, rotate, shift, scale, brightness and contrast")
            self.patch = whole("patch", self.patch)
        ranges = geometric_ranges(self.rotate, self.shift, self.scale, self.brightness, self.contrast, self.limits)
        vars(self).update({name: ends for name, ends in ranges.items() if getattr(self, name) is not None})

    def _check_lighting(self) -> None:
        ball = self.eps, self.eps_scale, self.target
        if any(part is not None for part in ball) or self.norm != "inf" or self.objective == "radius":
            raise InputError("brightness and contrast go without eps, eps_scale, norm, target and the objective radius")
        if self.limits != PIXELS:
            raise InputError("brightness and contrast are for images in the range 0 1")
        self.brightness, self.contrast = around("brightness", self.brightness, 0), around("contrast", self.contrast, 1)

    @classmethod
    def overridden(cls, tracked: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        stale = ["trust_solver"]  # only the command line can ask for that
        if given.keys() & set(_SIZES[1:]) or given.get("norm") not in (None, tracked.get("norm", "inf")):
            stale += [*_SIZES, "norm", "search"]  # the run chose its search for its own question
        elif "eps" in given or given.get("objective") == "radius":  # the run's ε was not meant as a ceiling
            stale += _SIZES
        if "change" in given or ("change" in tracked and "change" not in stale):
            stale.append("eps_scale")
        return {key: value for key, value in tracked.items() if key not in stale} | given

    @classmethod
    def lacks(cls, options: dict[str, Any]) -> str | None:
        return None if cls.is_curve(options) else super().lacks(options)

    @classmethod
    def is_curve(cls, settings: dict[str, Any]) -> bool:
        return settings.get("objective") == "radius"
