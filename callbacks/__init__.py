"""Lightning callbacks that log, at every validation epoch, what can be proved about the model."""

from callbacks.exact import ExactCertification
from callbacks.lipschitz import LipschitzCertification
from callbacks.smoothing import SmoothingCertification

__all__ = ["ExactCertification", "LipschitzCertification", "SmoothingCertification"]
