"""Lightning callbacks that log, at every validation epoch, what can be proved about the model."""

from certlight.callbacks.exact import ExactCertification
from certlight.callbacks.lipschitz import LipschitzCertification
from certlight.callbacks.smoothing import SmoothingCertification

__all__ = ["ExactCertification", "LipschitzCertification", "SmoothingCertification"]
