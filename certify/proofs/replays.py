"""What the network does at single points, worked out in float64."""

import numpy as np

from certlight.certify.proofs import NoEvidenceError, require
from certlight.certify.proofs.backward import Choices
from certlight.certify.proofs.bounds import Bounds
from certlight.certify.proofs.layers import Layer
from certlight.certify.proofs.proof import Claim
from certlight.certify.proofs.values import Array, Form


class Run:
    def __init__(self, layers: list[Layer], point: Array) -> None:
        self._bounds = Bounds.at(layers, point)
        self._jumps = any(layer.jumps for layer in layers)
        self.outputs = self._bounds.of[-1].lower[:, 0]

    def least(self, claim: Claim) -> Array:
        """How low float32's rounding can take each of the claim's terms: to first order, if nothing jumps."""
        bounds = self._bounds
        if self._jumps:
            bounds = Bounds.within(bounds.layers, bounds.of[0], float32=True)
        for node in range(1, bounds.last + 1):
            bounds.renew(node)
        found = []
        for part in bounds.chunks(np.arange(claim.constants.size)):
            targets, terms = np.divmod(part, claim.constants.shape[1])
            distinct, places = np.unique(targets, return_inverse=True)
            at, rows = claim.rows_of(distinct)
            found.append(bounds.minimum(bounds.last, Form(at, rows[places, terms].T), 0 * part, Choices())[0])
        return np.concatenate(found).reshape(claim.constants.shape) + claim.constants

    def check_breaks(self, claim: Claim, ties: bool, otherwise: str) -> None:
        """Some target's terms are all negative. With `ties`, or where the claim is strict, 0 will do."""
        require(claim.width == len(self.outputs), "the claim does not fit the network")
        terms = claim.values(self.outputs)
        if not ((terms < 0) | ((terms == 0) & (ties | claim.strict))).all(1).any():
            require(self.least(claim).max(1).min() <= 0, otherwise)
            raise NoEvidenceError("only float32's rounding could bear it out")

    def check_predicts(self, prediction: int, of: str = "the sample") -> None:
        if not self.outputs[prediction] >= self.outputs.max():
            row = 1.0 * (np.arange(len(self.outputs)) == self.outputs.argmax())
            row[prediction] -= 1
            otherwise = f"for {of}, the network predicts {self.outputs.argmax()}, not {prediction}"
            require(self.least(Claim(row[None, None], np.zeros((1, 1)))).item() <= 0, otherwise)

    def check_gives(self, outputs: Array, tolerance: float) -> None:
        """They come from a float32 run, and were worked back from limits that lie `tolerance` away."""
        zeros, slack = np.zeros(len(outputs)), 2.0**-50 * (np.abs(outputs) + tolerance)
        lower, negated_upper = np.split(self.least(Claim.within(zeros, zeros))[:, 0], 2)
        possible = (lower <= outputs + slack) & (outputs - slack <= -negated_upper)
        require(possible.all(), "the limits are not the sample's")
        if not (np.abs(outputs - self.outputs) <= tolerance / 100).all():
            raise NoEvidenceError("float32's rounding moves the sample's outputs by over a hundredth of the tolerance")
