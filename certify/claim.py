"""What a certificate is about: a function, a region, a condition and an arithmetic. Imports no torch.

A claim is made once, from what the user said and what the model declares. The certifiers work from it, a result folder
stores it, and `words` says it to a reader. In the folder, a method's `settings` are what the user said, and its
`function` is what was then settled about the output.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from certlight.certify.methods import kind_of
from certlight.certify.moves import Move, moves_of
from certlight.certify.phrases import Extent, between, by_input, flat, round_down, span
from certlight.certify.settings import GEOMETRY, PIXELS

Reading = Literal["values", "scores", "threshold", "class"]
Range = tuple[float, float]

_MOST_COMPARISONS = 24  # that a claim spells out
_COVERS = {"float32": ", and in real numbers", "tf32": ", in float32 and in real numbers", "real": " only"}
_RANGES = {
    "rotate": "rotation from {:g}° to {:g}°",
    "shift": "shifts from {:g} to {:g} pixels",
    "scale": "scale from {:g} to {:g}",
    "brightness": "brightness b from {:g} to {:g}",
    "contrast": "contrast c from {:g} to {:g}",
}


@dataclass(frozen=True, kw_only=True)
class Function:
    """Which function of the model is meant.

    Attributes:
        output: The name or the position of the output; None if the model has only one.
        reading: The output holds plain `values`, `scores` of which the largest wins, one number that means class 1
            above the `threshold`, or the `class` itself. None if that is not known yet, or was not recorded.
        before: The final steps, such as a softmax, that keep the order of the classes. Bounds end before them.
        mean, std: The normalisation in front of the model.
        layout: Where the model takes an image's channels, if the user had to say.
    """

    output: str | int | None = None
    reading: Reading | None = None
    threshold: float | None = None
    before: tuple[str, ...] = ()
    mean: Any = None
    std: Any = None
    layout: str | None = None

    @classmethod
    def of(cls, values: dict[str, Any]) -> Function:
        return cls(**{each.name: _frozen(values[each.name]) for each in fields(cls) if each.name in values})

    def recorded(self) -> dict[str, Any]:
        """What the settings do not say, as JSON."""
        return {"output": self.output, "reading": self.reading, "threshold": self.threshold, "before": [*self.before]}

    def words(self, columns: Sequence[str] | None) -> list[str]:
        output = "its output" if self.output is None else f"its output {self.output!r}"
        sentences = []
        if self.mean is not None or self.std is not None:
            mean = by_input(self.mean or 0, columns, "{:g}".format)
            std = by_input(self.std or 1, columns, "{:g}".format)
            sentences.append(f"Distances are before normalisation, which has the mean {mean} and the std {std}.")
        if self.layout:
            sentences.append(f"The network gets each image with its {self.layout.replace('_', ' ')}.")
        if self.reading == "threshold":
            sentences.append(f"The network's class is 1 where {output} is above {self.threshold:.15g}, and else 0.")
        elif self.reading == "scores":
            sentences.append(f"The network's class is the place of the largest number in {output}.")
        elif self.reading == "class":
            sentences.append(f"The network's class is {output}.")
        elif self.output is not None:
            sentences.append(f"This is about {output}.")
        return [*sentences, "If it mixes the rows of a batch, it must get each input alone."]


@dataclass(frozen=True, kw_only=True)
class Changes:
    """The region: what may change about each sample.

    Attributes:
        eps: The ball's radii, ascending; for smoothing, those that are tested. With none, each record has its own.
        is_ceiling: Whether `eps` is only where the search for each sample's radius ends.
        geometry: The ranges of rotation, shift, scale, brightness and contrast that were given, by name.
        moves: For a row, how each input may move.
        own: The kind of region, if each sample came with its own, from Python.
        lower, upper, radii: The extremes over those samples of a `Box`'s corners, and of a `Ball`'s radius.
        whole: The places of a `Box`'s inputs that take only whole numbers.
        of_tokens: Whether those stand for tokens.
    """

    norm: str
    eps: tuple[float, ...] = ()
    is_ceiling: bool = False
    eps_scale: Any = None
    range: Range | None = PIXELS
    geometry: tuple[tuple[str, Range], ...] = ()
    patch: int | None = None
    moves: tuple[Move, ...] = ()
    own: str | None = None
    lower: Extent | None = None
    upper: Extent | None = None
    radii: Extent | None = None
    whole: tuple[int, ...] = ()
    of_tokens: bool = False

    def besides_a_ball(self, columns: Sequence[str] | None = None) -> list[str]:
        """The changes of geometry and lighting, the patch, or a row's moves, in words."""
        if self.moves:
            names = columns or [f"input {place}" for place in range(len(self.moves))]
            moves = [f"{name} {move.size}" for name, move in zip(names, self.moves, strict=True) if not move.is_fixed]
            return moves or ["no change"]
        if self.patch:
            return [f"any patch of {self.patch} × {self.patch} pixels"]
        return [_RANGES[name].format(*ends) for name, ends in self.geometry]

    def _of_moves(self, columns: Sequence[str] | None, categories: Mapping[str, int]) -> str:
        names = columns or [f"input {place}" for place in range(len(self.moves))]
        named = zip(names, self.moves, strict=True)
        moves = [f"{name} {move.words(categories.get(name, 0))}" for name, move in named if not move.is_fixed]
        return f"changes of {', '.join(moves)}" if moves else "no change"

    def words(self, columns: Sequence[str] | None = None, categories: Mapping[str, int] | None = None) -> str:
        if self.moves:
            return f"under {self._of_moves(columns, categories or {})}, all at once and with all else fixed"
        norm = f"ℓ{self.norm}".replace("inf", "∞")
        radii = ", ".join(map(round_down, self.eps))
        if changes := self.besides_a_ball():
            on_top = [f"{norm} ε = {radii} on top"] if any(self.eps) else []
            return "under " + ", ".join(changes + on_top)
        if self.own == "Ball":
            return f"at every input within the sample's own {norm} radius"
        if self.own:
            return f"at every input of the sample's own {self.own}"
        if self.eps and not self.is_ceiling:
            return f"at every input within {norm} ε = {radii} of the sample"
        return f"at every input within the record's {norm} radius" + (f", which ends at {radii}" if radii else "")

    def details(self, columns: Sequence[str] | None) -> list[str]:
        sentences = []
        if dict(self.geometry).keys() & {"brightness", "contrast"}:
            sentences.append("The lighting is x′ = clip(c·x + b).")
        if self.lower and self.upper:
            sentences.append(f"The boxes are: {between('input', self.lower, self.upper)}.")
        if self.radii:
            sentences.append(f"That radius is {span(self.radii.least[0], self.radii.most[0])}.")
        if self.eps and not self.is_ceiling and (columns or self._is_scaled):
            sentences.append(self._reach(max(self.eps), columns))
        elif self._is_scaled:
            sentences.append(f"A distance of 1 stands for {by_input(self.eps_scale, columns, _move)}.")
        if self.range:
            sentences.append("Inputs stay from {:g} to {:g}.".format(*self.range))
        elif self.own in (None, "Ball") and not self.moves:
            sentences.append("Inputs have no limits.")
        return sentences

    def kinds(self, columns: Sequence[str] | None, categories: Mapping[str, int]) -> list[str]:
        """That inputs are whole makes a claim weaker, so every claim says it."""
        if self.of_tokens:
            return ["Each input is a whole number: a place in its position's list of ids, in the setting tokens."]
        names = [columns[place] if columns else f"input {place}" for place in self.whole]
        kinds = {
            "whole numbers": [name for name in names if name not in categories],
            "the listed categories": [name for name in names if name in categories],
        }
        return [f"Only {kind} are covered for {', '.join(own)}." for kind, own in kinds.items() if own]

    def sentences(self, columns: Sequence[str] | None) -> str:
        """The end of a sentence, and the details, without the last full stop."""
        return " ".join([f"{self.words()}.", *self.details(columns)]).removesuffix(".")

    @property
    def _is_scaled(self) -> bool:
        return self.eps_scale is not None and any(factor != 1 for factor in flat(self.eps_scale))

    def _reach(self, eps: float, columns: Sequence[str] | None) -> str:
        factors = 1 if self.eps_scale is None else self.eps_scale
        moves = by_input(factors, columns, lambda factor: _move(eps * factor))
        which = "That" if len(self.eps) == 1 else "The largest ε"
        return f"{which} allows, {'all at once' if self.norm == 'inf' else 'each alone'}: {moves}."


@dataclass(frozen=True, kw_only=True)
class Condition:
    """What must hold on the region.

    Attributes:
        labelled: Whether the class is a given label, and not the model's own answer.
        against: The one class that the label must beat; by default all.
        tolerance: In place of a class, how far any output may move from its value at the sample.
        is_own: Whether, in place of a class, each sample came with a specification of its own, from Python.
        low, high: For a `Within`, the extremes of those samples' limits.
        source: For a property, where it came from. No checker can confirm that.
        is_two_runs: Whether `source` is a sentence of ours, which speaks of the region too.
        clauses: Its comparisons, each an output, a sign and whether it is strict. One of each clause must hold.
    """

    labelled: bool = True
    against: int | None = None
    tolerance: float | None = None
    is_own: bool = False
    low: Extent | None = None
    high: Extent | None = None
    source: str | None = None
    is_two_runs: bool = False
    clauses: tuple[tuple[tuple[int, int, bool], ...], ...] | None = None

    def details(self) -> list[str]:
        if self.clauses is None:
            return []
        if self.is_two_runs:
            return [
                f"The proofs are about one network of both runs, which {self.words()}; each m is a comparison.",
                "`check` confirms that on the stored regions. It cannot confirm the words before it.",
            ]
        return [f"Each output m is the difference between the sides of a comparison in this property: {self.source}."]

    def words(self) -> str:
        if self.clauses is not None:
            return f"has outputs m with {_formula(self.clauses)}"
        if self.tolerance:
            return f"keeps every output within {self.tolerance:g} of its value at the sample,"
        if self.low and self.high:
            return f"keeps its outputs within the sample's own limits ({between('output', self.low, self.high)})"
        if self.against is not None:
            return f"puts the sample's label above class {self.against}"
        if self.is_own:
            return "meets the sample's own specification"
        return "gives the sample's label" if self.labelled else "keeps its own answer, right or wrong,"


@dataclass(frozen=True)
class Votes:
    """For smoothing: the noise under which the function votes, and the chance that an answer is wrong."""

    noise: str
    sigma: float
    n: int
    alpha: float
    precision: str
    denoiser: str | None = None

    def words(self) -> str:
        how = "in full precision, not in 16 bits" if self.precision == "32" else f"in the precision {self.precision}"
        cleaned = f" Each noisy image first goes through the denoiser {self.denoiser}." if self.denoiser else ""
        return (
            f"The smoothed classifier is the network's most likely class under {self.noise} noise, σ = {self.sigma:g}. "
            f"An answer rests on at most n = {self.n} draws, and is wrong with a chance of at most α = {self.alpha:g}. "
            f"The network votes {how}.{cleaned}"
        )


@dataclass(frozen=True, kw_only=True)
class Claim:
    """What the verdict `certified` says of a sample.

    Attributes:
        method: The name of the method that it is put to.
        arithmetic: `float32`, `tf32` or `real`. None for smoothing, which counts real runs, and in format 1.
        votes: For smoothing, unless the results are a published log, which does not record them.
        columns: The names of a table's inputs.
        categories: Those of them that are categories, each with how many it has.
        resized: The height and the width that the data's images were brought to, to make the samples.
    """

    method: str
    function: Function
    region: Changes
    condition: Condition
    arithmetic: str | None = None
    votes: Votes | None = None
    columns: tuple[str, ...] | None = None
    categories: tuple[tuple[str, int], ...] = ()
    resized: tuple[int, int] | None = None

    @classmethod
    def of(cls, method: str, entry: dict[str, Any], data: dict[str, Any] | None = None) -> Claim:
        """From a method's `entry` in a summary, and from what the summary says of the `data`."""
        settings = entry.get("settings", {})
        data = data or {}
        extent = {name: _extent(*ends) for name, ends in entry.get("extent", {}).items()}
        limits = settings.get("range", None if "region" in settings else PIXELS)
        radii = settings.get("radius", settings.get("eps"))
        region = Changes(
            norm=str(settings.get("norm") or entry.get("norm") or kind_of(method).default_norm),
            eps=() if radii is None else tuple(sorted(radii)) if isinstance(radii, list | tuple) else (radii,),
            is_ceiling=settings.get("objective") == "radius",
            eps_scale=_frozen(settings.get("eps_scale")),
            range=None if limits == "none" else _frozen(limits),
            geometry=tuple((name, _frozen(settings[name])) for name in GEOMETRY if settings.get(name)),
            patch=settings.get("patch"),
            moves=moves_of(settings["change"]) if "change" in settings else (),
            own=settings.get("region"),
            lower=extent.get("lower"),
            upper=extent.get("upper"),
            radii=extent.get("eps"),
            whole=tuple(settings.get("whole", ())),
            of_tokens="tokens" in settings,
        )
        condition = Condition(
            labelled=data.get("labelled", True),
            against=settings.get("against"),
            tolerance=settings.get("tolerance"),
            is_own="region" in settings and "against" not in settings,  # `verify` notes `against` for a label
            low=extent.get("low"),
            high=extent.get("high"),
            source=settings.get("property"),
            is_two_runs="two_runs" in settings,
            clauses=_frozen(settings.get("clauses")),
        )
        settled = {key: value for key, value in entry.get("function", {}).items() if key in Function().recorded()}
        votes = None
        if kind_of(method).smoothed and "sigma" in settings:
            precision = str(settings.get("precision", "32"))
            noise, sigma, n, alpha = (settings[name] for name in ("noise", "sigma", "n", "alpha"))
            votes = Votes(noise, sigma, n, alpha, precision, settings.get("denoiser"))
        return cls(
            method=method,
            function=Function.of(settings | settled | {"layout": data.get("reading", {}).get("layout")}),
            region=region,
            condition=condition,
            arithmetic=settings.get("arithmetic"),
            votes=votes,
            columns=_frozen(data.get("columns")),
            categories=tuple((name, len(words)) for name, words in data.get("categories", {}).items()),
            resized=_frozen(data.get("resized")),
        )

    def words(self) -> str:
        """The claim in a few sentences, by the names of the columns where there are names."""
        kind = kind_of(self.method)
        subject = "the smoothed classifier" if kind.smoothed else "the network itself"
        categories = dict(self.categories)
        if self.condition.is_two_runs:
            meaning = f"Certified means that {self.condition.source}."
        elif kind.proves:
            where = self.region.words(self.columns, categories)
            meaning = f"Certified means that {subject} {self.condition.words()} {where}."
        elif kind.refutes:
            meaning = (
                "Nothing is proved, and unknown means only that no counterexample was found. Falsified means that one "
                f"was, against the claim that {subject} {self.condition.words()} {self.region.words()}."
            )
        else:
            meaning = f"Each prediction is the answer of {subject} at the sample."
        sentences = [meaning]
        if self.resized:
            sentences.append("Each sample is an image after it was resized to {} × {}.".format(*self.resized))
        sentences += self.condition.details()
        if not self.condition.is_two_runs:
            sentences += self.region.details(self.columns)
        sentences += self.region.kinds(self.columns, categories)
        sentences += self.function.words(self.columns)
        if self.votes:
            sentences.append(self.votes.words())
        elif kind.smoothed:
            sentences.append("The log does not record σ, n or α, and its norm is assumed.")
        elif self.arithmetic:
            sentences.append(f"This holds in {self.arithmetic} arithmetic{_COVERS.get(self.arithmetic, '')}.")
        return " ".join(sentences)


def _formula(clauses: Sequence[Sequence[tuple[int, int, bool]]]) -> str:
    if sum(map(len, clauses)) > _MOST_COMPARISONS:
        return f"all {len(clauses)} clauses true that the settings list"
    signs = {(1, True): ">", (1, False): "≥", (-1, True): "<", (-1, False): "≤"}
    each = [" or ".join(f"m{i} {signs[sign, strict]} 0" for i, sign, strict in clause) or "false" for clause in clauses]
    return " and ".join(f"({words})" if len(each) > 1 and " or " in words else words for words in each) or "any values"


def _move(size: float) -> str:
    return f"±{round_down(size, 6)}" if size else "fixed"


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _extent(least: list[Any], most: list[Any]) -> Extent:
    """JSON has no infinity, so that is stored as text."""
    return Extent(tuple(map(float, least)), tuple(map(float, most)))
