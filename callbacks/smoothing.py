"""Randomized smoothing at every validation epoch."""

from collections.abc import Sequence
from typing import Any

from callbacks.base import Certification
from certify.metrics import predict_metrics, smoothing_metrics
from certify.smoothing.certifiers import Predict, Smoothing, sorted_radii


class SmoothingCertification(Certification):
    """Logs CERTIFY and PREDICT for the smoothed classifier, which is not the network itself, on a validation subset.

    The metrics are `val/smoothing/certified_acc_<radius>` for each radius, and PREDICT's `val/smoothing/predict_acc`
    and `val/smoothing/abstain`. The arguments that are not listed are those of `certify.Smoothing`.

    Args:
        sigma: The noise's standard deviation, in pixel units.
        radii: The radii to track; by default `sigma`.
        samples: The size of the subset.
        n: The draws that CERTIFY counts for each image; with `sequential`, at most so many.
        sequential: Test only `radii`, and stop drawing for an image once they are decided.
        predict_n: PREDICT's draws for each image.
        every_n_epochs: Skip the validation epochs between.
        seed: Chooses the subset and the noise, which are the same at every epoch.
    """

    def __init__(
        self,
        sigma: float,
        *,
        radii: Sequence[float] | None = None,
        samples: int = 100,
        n: int = 1000,
        sequential: bool = False,
        predict_n: int = 100,
        noise: str = "gaussian",
        n0: int = 100,
        alpha: float = 0.001,
        two_sided: bool = False,
        shared_noise: bool = True,
        batch_size: int | None = None,
        precision: str = "32",
        every_n_epochs: int = 1,
        seed: int = 0,
    ) -> None:
        predict = Predict(
            sigma,
            n=predict_n,
            noise=noise,
            alpha=alpha,
            shared_noise=shared_noise,
            batch_size=batch_size,
            precision=precision,
            seed=seed,
        )
        radii = sorted_radii(sigma if radii is None else radii)
        shared: dict[str, Any] = predict.settings() | {"n": n}
        smoothing = Smoothing(
            **shared,
            n0=n0,
            radius=radii if sequential else None,
            two_sided=two_sided,
            batch_size=batch_size,
        )
        smoothing.check_reachable(radii[-1])
        smoothing.lane = predict.lane = 1
        jobs = [(smoothing, smoothing_metrics(radii)), (predict, predict_metrics())]
        super().__init__("val/smoothing/", jobs, radii, samples, every_n_epochs, seed)
