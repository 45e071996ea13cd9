"""CERTIFY and PREDICT, for the smoothed classifier."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from certlight.certify.settings import RARE, UNRECORDED, Radii, Settings


@dataclass(eq=False)
class VoteSettings(Settings):
    """The methods smoothing and predict, for the smoothed classifier

    Attributes:
        sigma: The noise's standard deviation on each input.
        noise: gaussian or discrete for ℓ2; laplace or uniform for ℓ1.
        n: The draws that are counted; predict takes 1000 by default.
        alpha: The probability that a sample's answer is wrong.
        shared_noise: All samples get the same draws. That is faster, but their failures are no longer independent.
        batch_size: Noisy inputs in a forward pass; by default chosen for the network and the device.
        independent_rows: Your word that the network treats a batch's rows independently. Without it, a network for
            which that cannot be proved votes on one input at a time.
        denoiser: A diffusion model that cleans each noisy image for a network that never saw noise: a name on the
            Hugging Face hub, such as google/ddpm-cifar10-32, or a folder. none drops the one that a run tracked.
        precision: 32, bf16 or 16: the network runs under autocast, and is then a slightly different classifier.
        compile: Run the network through torch.compile, which may round differently.
        seed: For the noise.
    """

    sigma: float
    _: KW_ONLY
    noise: str = field(default="gaussian", metadata={"choices": ("gaussian", "discrete", "laplace", "uniform")})
    n: int = 100_000
    alpha: float = 0.001
    shared_noise: bool = True
    batch_size: int | None = field(default=None, metadata=UNRECORDED)
    independent_rows: bool = field(default=False, metadata=RARE)
    denoiser: str | None = field(default=None, metadata=RARE)
    precision: str = field(default="32", metadata={"choices": ("32", "bf16", "16")})
    compile: bool = field(default=False, metadata=UNRECORDED)
    seed: int = field(default=0, metadata={"words": "index"})

    needs = ("sigma",)
    smoothed = True

    def mismatch(self, sigma: float | None = None, noise: str | None = None) -> str | None:
        # The discretised Gaussian stands in for the Gaussian.
        kinds = {"gaussian" if kind in ("discrete", None) else kind for kind in (noise, self.noise)}
        if sigma is None or (sigma == self.sigma and len(kinds) == 1):
            return None
        return (
            f"the network was trained with {noise} noise of σ = {sigma:g}, but is certified "
            f"with {self.noise} noise of σ = {self.sigma:g}; the certificates hold, but may be weaker"
        )


@dataclass(kw_only=True, eq=False)
class SmoothingSettings(VoteSettings):
    """The method smoothing

    Attributes:
        n0: The draws that choose the class. They are never counted.
        radius: Test only these radii, and stop drawing once each is decided, or after n draws.
        two_sided: Bound the runner-up too, with alpha/2 for each bound. Choose this before seeing any result.
    """

    n0: int = 100
    radius: Radii = field(default=None, metadata={"words": "radii"})
    two_sided: bool = False

    names = ("smoothing",)
    implementation = "certlight.certify.smoothing.certifiers.Smoothing"
    implied_by = ("sigma",)
    inherits = ("sigma", "noise")

    @classmethod
    def overridden(cls, tracked: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        return tracked | ({"radius": None} if given.get("two_sided") else {}) | given

    @classmethod
    def is_curve(cls, settings: dict[str, Any]) -> bool:
        return not settings.get("radius")


@dataclass(kw_only=True, eq=False)
class PredictSettings(VoteSettings):
    """The method predict"""

    n: int = 1000

    names = ("predict",)
    implementation = "certlight.certify.smoothing.certifiers.Predict"
    inherits = ("sigma", "noise", "n", "alpha", "denoiser")
    proves = False
