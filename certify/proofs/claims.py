"""What each record claims, and which evidence that takes. A function returns whether there was a claim, or raises."""

import gzip
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from math import inf, prod
from typing import Any

import numpy as np

from certlight.certify.proofs import NoEvidenceError, require
from certlight.certify.proofs.bounds import check_fits
from certlight.certify.proofs.covers import Cover
from certlight.certify.proofs.ends import before_softmax, only_orders, with_its_inputs
from certlight.certify.proofs.fields import ARITHMETICS, Record, check_absent, check_fields, is_count, is_number
from certlight.certify.proofs.files import MAX_NETWORK, NO_LABEL, Files
from certlight.certify.proofs.layers import Layer
from certlight.certify.proofs.network import Network, read_network
from certlight.certify.proofs.pictures import NEUTRAL, Geometry, Patch, Pictures
from certlight.certify.proofs.proof import Claim, Replay, Step, read_steps
from certlight.certify.proofs.queries import read_cases
from certlight.certify.proofs.regions import Ball, Box, Lighting, Moves
from certlight.certify.proofs.replays import Run
from certlight.certify.proofs.runs import allow_for
from certlight.certify.proofs.values import Array
from certlight.certify.proofs.votes import VOTE_SETTINGS, check_votes

SMOOTHED, PROVED = ("smoothing", "predict"), ("exact", "lp", "crown", "ibp")
# A setting that is not listed may change what is claimed. The network's file has those of the function built in.
_SHARED = {"range", "eps_scale", "mean", "std", "output", "threshold", "seed"}
_CHANGES = {*NEUTRAL, "patch", "change"}
_FOR_BALLS = _SHARED | _CHANGES | {"arithmetic", "eps", "norm", "tolerance", "objective", "target"}
_FOR_BALLS |= {"method", "search", "solver", "trust_solver", "attack", "timeout"}
_FOR_REGIONS = _CHANGES | {
    "arithmetic",
    "region",
    "eps",
    "norm",
    "range",
    "eps_scale",
    "whole",
    "tokens",
    "against",
    "property",
    "clauses",
    "two_runs",
    "mean",
    "std",
    "timeout",
    "ends",
    "output",
    "threshold",
}
_TAKES = {"Patch": {"patch"}, "Geometry": {*NEUTRAL, "eps"}, "Lighting": {"brightness", "contrast"}}
_TAKES |= {"Moves": {"change"}}
_FOR_VOTES = _SHARED | VOTE_SETTINGS
_FOR_ATTACKS = _SHARED | {"eps", "norm", "tolerance", "steps", "starts", "rivals"}
_OF_A_WITNESS = ("counterexample_class", "counterexample_parameters")


class Judge:
    """Of one method's records."""

    def __init__(self, files: Files, method: str) -> None:
        self.files, self.method = files, method
        self.settings = {} if files.is_query else files.index["methods"][method]["settings"]

    @cached_property
    def network(self) -> Network:
        self.files.evidence(f"{self.method}.onnx")
        network = read_network(self.files.read(f"proofs/{self.method}.onnx", MAX_NETWORK))
        arithmetic = (self.files.index if self.files.is_query else self.settings).get("arithmetic")
        allow_for(network.layers, merging=self.files.covers_merging, tf32=arithmetic == "tf32")
        return network

    def _steps(self, index: int) -> Iterator[Step]:
        with gzip.open(self.files.evidence(f"{self.method}_{index}.gz")) as file:
            yield from read_steps(file)  # type: ignore[arg-type]

    def __call__(self, record: Record) -> bool:
        if self.files.is_query:
            return self._answer(record)
        self._check_settings()
        check_fields(record)
        label, prediction, verdict = record["label"], record["prediction"], record["verdict"]
        require(label is not None or "tolerance" in self.settings or "region" in self.settings, "it has no label")
        if self.files.has_proofs:
            rows, _, y, _ = self.files.samples
            require(record["index"] in rows, "its index is that of none of the samples")
            if (true := y[rows[record["index"]]]) != NO_LABEL:
                require(label == true, _OTHER_LABEL)
            elif "region" in self.settings:
                require(label is None, _OTHER_LABEL)
            else:  # the model's own answer stands for the label
                require(prediction in (label, None), _OTHER_LABEL)
        right = prediction == label or (prediction is None and "region" in self.settings)
        if self.method == "attack":
            require(verdict != "certified" and record["radius"] is None, "an attack certifies nothing")
            if self.files.has_proofs and "proofs/attack.onnx" not in self.files.index["proofs"]["files"]:
                raise NoEvidenceError("the folder holds no network: only one that the bounds take can be checked")
        if self.method not in SMOOTHED:
            require(verdict in (("certified", "falsified", "unknown") if right else ("misclassified",)), _MISMATCH)
            return self._deterministic(record)
        answered = "correct" if record.get("network_prediction") is None else "predicted"
        success = "certified" if self.method == "smoothing" else answered
        require(verdict == ("abstained" if prediction is None else success if right else "misclassified"), _MISMATCH)
        check_absent(record, "radius_upper", *_OF_A_WITNESS)
        if prediction is not None:
            check_votes(self.files, self.method, record)
        require(prediction is not None or record["radius"] is None, "an abstention has no radius")
        return prediction is not None

    def _check_settings(self) -> None:
        settings = self.settings
        known = _FOR_VOTES if self.method in SMOOTHED else _FOR_REGIONS if "region" in settings else _FOR_BALLS
        if unknown := settings.keys() - (_FOR_ATTACKS if self.method == "attack" else known):
            raise NoEvidenceError(f"there is no rule for the setting {min(unknown)[:40]!r}")
        require(settings.get("arithmetic", "real") in ARITHMETICS, _NO_ARITHMETIC)
        if self.method in PROVED:
            given = (settings.keys() & _CHANGES) | ({"eps"} if settings.get("eps") is not None else set())
            fits = settings.get("region", self._kind) == self._kind and given <= _TAKES.get(self._kind, given)
            shaped = settings.get("norm", "inf") != "inf" or settings.get("eps_scale") is not None
            plain = not (shaped and self._kind in ("Geometry", "Patch", "Moves"))
            one_ball = self._kind not in ("Ball", "Box") or bool(given) != ("region" in settings)
            ranged = settings.get("region") not in ("Ball", "Geometry", "Patch") or "range" in settings
            fits = fits and (self._kind == "Box" or not settings.keys() & {"whole", "tokens"})
            require(fits and plain and one_ball and ranged, "the settings do not name one allowed set")

    @property
    def _kind(self) -> str:
        """Of the allowed set."""
        kinds = {"Patch": {"patch"}, "Geometry": {"rotate", "shift", "scale"}, "Lighting": {"brightness", "contrast"}}
        kinds["Moves"] = {"change"}
        named = (kind for kind, names in kinds.items() if names & self.settings.keys())
        return next(named, self.settings.get("region", "Ball"))

    def _deterministic(self, record: Record) -> bool:
        verdict, radius, upper = record["verdict"], record["radius"], record["radius_upper"]
        claims = verdict != "unknown" or radius is not None or upper is not None
        has_witness = verdict != "misclassified" and (verdict == "falsified" or upper is not None)
        if not has_witness:
            check_absent(record, *_OF_A_WITNESS)
        index, layers, (x, stored) = record["index"], self.network.layers, self._sample(record["index"])
        run = Run(layers, x)
        for name in ("label", "prediction", "counterexample_class"):
            require((record.get(name) or 0) < len(run.outputs), f"its {name} is none of the network's classes")
        if record["prediction"] is not None:
            require(record["label"] is not None, "a regression has no prediction")
            run.check_predicts(record["prediction"])
        if verdict == "misclassified":
            require(radius is None, "a wrong answer has no radius")
            run.check_breaks(_leads(record["label"], len(run.outputs)), True, "the network gets the sample right")
            return True
        if not claims:
            return False

        steps = self._steps(index)
        claim, eps = self._claim(record, run, steps), np.max(self.settings.get("eps") or 0)
        require(self._has_radius or (radius is None and upper is None), "its allowed set has no radius")
        if has_witness:
            region = self._region(index, x, eps if upper is None else min(eps, upper))
            self._check_witness(record, region, claim, _next(steps, "witness")["point"], stored)
        if verdict == "certified" or radius is not None:
            if self.method not in PROVED or record.get("trusted") or record.get("arithmetic") == "estimated":
                raise NoEvidenceError("a solver's word, a Lipschitz bound or a record of format 1 has no proof")
            if verdict == "certified" and self._has_radius:
                require(radius is not None, "it is certified, but has no radius")
                require(radius >= eps, "its radius is less than eps")
            require(
                record.get("arithmetic") == self.settings["arithmetic"], "its arithmetic is not that of the settings"
            )
            region, float32 = self._region(index, x, radius), self.settings["arithmetic"] != "real"
            claim = claim._replace(lead=self.network.lead * float32)
            if isinstance(region, Pictures):
                Cover(layers, region, claim, float32).run(steps)
            else:
                Replay(region.before(layers), region, claim, float32).run(steps)
        return True

    @property
    def _has_radius(self) -> bool:
        return not self.settings.keys() & {"region", *_CHANGES}

    @property
    def _in_float64(self) -> bool:
        """Whether the samples are those of a float64 model. Before format 3, they were rounded to float32."""
        stored = self.files.index["format"] >= 3 and self.files.samples[1].dtype == np.float64
        return stored and "region" not in self.settings

    def _sample(self, index: int) -> tuple[Array, Array]:
        """Flat, as the network takes it, and as it is stored."""
        rows, x, _, layout = self.files.samples
        require(layout.size == prod(self.network.layers[0].shape), "the samples do not fit the network")
        sample = x[rows[index]] / np.float32(255) if x.dtype == np.uint8 else x[rows[index]]
        sample = sample if "region" in self.settings or self._in_float64 else sample.astype(np.float32)
        return np.array(sample, dtype=np.float64).ravel()[layout.ravel()], sample

    def _own(self, name: str, index: int) -> Array:
        return np.array(self.files.array(f"{self.method}.{name}")[self.files.samples[0][index]], dtype=np.float64)

    def _region(self, index: int, x: Array, eps: float) -> Box:
        settings, (_, samples, _, layout), kind = self.settings, self.files.samples, self._kind
        if kind == "Lighting":
            return Lighting(x, settings["brightness"], settings["contrast"])
        if kind == "Box":
            return Box(self._own("lower", index), self._own("upper", index), whole=settings.get("whole", ()))
        low, high = (-inf, inf) if (limits := settings.get("range", (0, 1))) == "none" else limits
        limits = min(low, float(np.float32(low))), max(high, float(np.float32(high)))  # a sample may lie on an end
        if kind == "Moves":
            return Moves(x, settings["change"], limits)
        if kind in ("Geometry", "Patch"):
            places = layout.ravel()
            image = x[places.argsort()].reshape(-1, *samples.shape[-2:])
            channels, height, width = image.shape
            clear = channels == 1 or channels <= 4 < width or channels < height == width
            require(samples.ndim in (3, 4) and clear, "the samples are not clearly images with their channels first")
            return (
                Patch(image, places, settings["patch"], limits)
                if kind == "Patch"
                else Geometry(image, places, settings, limits)
            )
        if kind != "Ball":
            raise NoEvidenceError(f"there is no rule for the region {kind[:40]!r}")
        eps, shape = self._own("eps", index).item() if "region" in settings else eps, layout.shape
        return Ball(x, eps, float(settings["norm"]), _per_input(settings.get("eps_scale", 1), shape), limits)

    def _claim(self, record: Record, run: Run, steps: Iterator[Step]) -> Claim:
        if "clauses" in self.settings or "property" in self.settings:
            require(record["label"] is None and self.settings.get("against") is None, "a property has no label")
            return _holds(self.settings["clauses"], len(run.outputs))
        if record["label"] is not None:
            require("tolerance" not in self.settings, "a regression has no label")
            return _leads(record["label"], len(run.outputs), self.settings.get("against"))
        require(self.settings.get("against") is None, "a regression has no class to beat")
        if "region" in self.settings:
            return Claim.within(self._own("low", record["index"]), self._own("high", record["index"]))
        limits, tolerance = _next(steps, "limits"), self.settings["tolerance"]
        require(len(limits["low"]) == len(run.outputs), "the limits are not one for each output")
        for centre in (limits["low"] + tolerance, limits["high"] - tolerance):
            run.check_gives(centre, tolerance)
        return Claim.within(limits["low"], limits["high"])

    def _check_witness(self, record: Record, region: Box, claim: Claim, point: Array, sample: Array) -> None:
        require(region.holds(point), "the counterexample lies outside the allowed set")
        image, shown = self.files.counterexample(self.method, record["index"], sample)
        x, layout = region.input_at(point), self.files.samples[3].ravel()
        same_sample = np.array_equal(image, sample) or (
            not self._in_float64 and np.array_equal(image, sample.astype(np.float32))
        )
        same_point = np.allclose(shown.ravel()[layout], x, 2.0**-50 if self._in_float64 else 2e-7, 1e-12)
        require(same_sample and same_point, "the counterexample's file differs from the evidence")
        named = (record.get("counterexample_parameters") or {}).items()
        require(named <= dict(zip(region.names, point.tolist(), strict=False)).items(), _OTHER_PARAMETERS)
        run = Run(self.network.layers, x)
        run.check_breaks(claim, False, "the counterexample is none")
        if (given := record.get("counterexample_class")) is not None:
            require(record["label"] not in (given, None), "its counterexample_class is no other class than its label")
            run.check_predicts(given, "the counterexample")

    def _answer(self, answer: Record) -> bool:
        """To a query."""
        if (verdict := answer["verdict"]) in ("unknown", "timeout"):
            return False
        require(answer["arithmetic"] in ARITHMETICS, _NO_ARITHMETIC)
        layers, text = self.network.layers, self.files.read("query.vnnlib").decode()
        cases = read_cases(text, prod(layers[0].shape), prod(layers[-1].shape))
        if verdict == "sat":
            numbers = type(answer["x"]) is list and all(map(is_number, answer["x"]))
            require(numbers and len(answer["x"]) == prod(layers[0].shape), "its x is no input of the network")
            x = np.array(answer["x"], dtype=np.float64)
            require(answer["arithmetic"] == "real" or (x.astype(np.float32) == x).all(), "its x is not in float32")
            claims = [claim for box, claim in cases if box.holds(x)]
            require(claims, "the input lies in none of the query's boxes")
            run = Run(_with_inputs_for(claims[0], layers), x)
            nearest = min(claims, key=lambda claim: claim.values(run.outputs).max(1).min())
            run.check_breaks(nearest, True, "the input does not satisfy the query")
            return True
        require(verdict == "unsat", "the answer is none of sat, unsat, unknown and timeout")
        if answer.get("trusted"):
            raise NoEvidenceError("it rests on a solver's word")
        for number, (box, claim) in enumerate(cases):
            _replay_case(_with_inputs_for(claim, layers), box, claim, answer["arithmetic"], self._steps(number))
        return True


def _with_inputs_for(claim: Claim, layers: list[Layer]) -> list[Layer]:
    return with_its_inputs(layers) if claim.width > prod(layers[-1].shape) else layers


def _replay_case(layers: list[Layer], box: Box, claim: Claim, arithmetic: str, steps: Iterator[Step]) -> None:
    first = list(islice(steps, 1))
    if first and first[0]["step"] == "scores":
        require(arithmetic == "real" and only_orders(claim), "the query says more than which output is larger")
        layers, first = before_softmax(layers), []
    Replay(layers, box, claim, float32=arithmetic != "real").run(chain(first, steps))


_OTHER_PARAMETERS = "the counterexample's parameters differ from the evidence"
_OTHER_LABEL = "its label is not the sample's"
_NO_ARITHMETIC = "the arithmetic is none of float32, tf32 and real"
_MISMATCH = "its verdict does not go with its label and prediction"


def _next(steps: Iterator[Step], name: str) -> Step:
    require((step := next(steps, {})).get("step") == name, f"the evidence lacks its {name}")
    return step


def _leads(label: int, classes: int, against: int | None = None) -> Claim:
    """The label's lead over each other class."""
    check_fits(classes**2)
    eye = np.eye(classes)
    rivals = np.delete(eye, label, 0) if against is None else eye[[against]]
    require(len(rivals), "the network has only one class")
    return Claim((eye[label] - rivals)[:, None], np.zeros((len(rivals), 1)))


def _holds(clauses: list[list[list[Any]]], outputs: int) -> Claim:
    """Each clause lists comparisons as [output, sign, strict]. One with none is false, and no clause at all is true."""
    shape = max(1, len(clauses)), max([1, *map(len, clauses)])
    check_fits(prod(shape) * outputs)
    rows, constants, strict = np.zeros((*shape, outputs)), np.ones(shape), np.zeros(shape, dtype=bool)
    for target, clause in enumerate(clauses):
        constants[target] = 0 if clause else -1
        for term in range(shape[1] if clause else 0):
            output, sign, is_strict = clause[term % len(clause)]
            require(is_count(output) and sign in (-1, 1) and type(is_strict) is bool, "a clause is malformed")
            rows[target, term, output], strict[target, term] = sign, is_strict
    return Claim(rows, constants, strict=strict)


def _per_input(values: Any, shape: tuple[int, ...]) -> Array:
    """From a list for the channels, the inputs or the sensors, or any other array that broadcasts to a sample."""
    values = np.array(values, dtype=np.float64)
    if values.shape == shape[:1]:
        values = values.reshape(-1, *[1] * (len(shape) - 1))
    elif values.ndim == 1 and len(values) not in (1, prod(shape)):
        require(shape[:-2] in ((), (1,)) and len(values) not in shape[:-1], "eps_scale fits no one axis of a sample")
    return values.reshape(shape) if values.shape in ((prod(shape),), (1, *shape)) else np.broadcast_to(values, shape)
