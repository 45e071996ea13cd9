"""Denoised smoothing (Carlini et al. 2023): one step of a diffusion model before a classifier that never saw noise."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from certlight.certify.errors import InputError, first_line
from certlight.certify.graph.modules import device_of, is_its_graph
from certlight.certify.samples import per_input, sha256
from certlight.certify.settings import check_positive

_FILES = ("config.json", "diffusion_pytorch_model.safetensors", "scheduler_config.json")
_KINDS = ("epsilon", "v_prediction", "sample")  # what a diffusion model can be trained to predict


class Denoiser(nn.Module):
    """Takes pixels in [0, 1] under Gaussian noise of `sigma`, and gives its estimate of the clean ones."""

    def __init__(self, source: str | os.PathLike[str], sigma: float) -> None:
        super().__init__()
        check_positive("sigma", sigma)
        self.sigma = sigma
        with torch.random.fork_rng([]):  # its weights are drawn before they are read
            self.unet, scheduler = _load(source)
        size = self.unet.config.sample_size
        self.shape = (self.unet.config.in_channels, *((size, size) if isinstance(size, int) else size))

        # The diffusion model's pixels lie in [−1, 1], where the noise is twice as large.
        alpha_bar = scheduler.alphas_cumprod.double()
        is_enough = ((1 - alpha_bar) / alpha_bar).sqrt() >= 2 * sigma
        if not is_enough.any():
            raise InputError(f"the denoiser {source} was not trained for as much noise as σ = {sigma:g}")
        timestep = torch.tensor([int(is_enough.nonzero()[0])])
        self.timestep = nn.Buffer(timestep)
        self.signal = math.sqrt(alpha_bar[timestep].item())
        noise = math.sqrt(1 - self.signal**2)
        # The clean image, as factors on the network's input and on its output.
        self.factors = {
            "epsilon": (1 / self.signal, -noise / self.signal),
            "v_prediction": (self.signal, -noise),
            "sample": (0.0, 1.0),
        }[scheduler.config.prediction_type]
        self.requires_grad_(False).eval()

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.shape:
            raise InputError(f"the denoiser takes images of shape {self.shape}, but these have {tuple(x.shape[1:])}")
        x_t = (self.signal * (2 * x - 1)).to(self.unet.dtype)
        predicted = self.unet(x_t, self.timestep).sample[:, : x.shape[1]]  # further channels hold a variance
        on_input, on_output = self.factors
        clean = (on_input * x_t + on_output * predicted).clamp(-1, 1)
        return ((clean + 1) / 2).to(x.dtype).contiguous()


class Denoised(nn.Module):
    """A classifier behind a diffusion denoiser, for `Smoothing` and `SmoothedClassifier`. It takes pixels in [0, 1].

    Args:
        classifier: Any model for images. It need not have seen noise in training.
        denoiser: A name on the Hugging Face hub, such as google/ddpm-cifar10-32, or a folder that diffusers saved.
        sigma: That of the smoothing.
        mean: What the classifier expects to be taken off each channel of the denoised image.
        std: What it expects each channel to be divided by, after that.
    """

    def __init__(
        self,
        classifier: nn.Module,
        denoiser: str | os.PathLike[str],
        sigma: float,
        *,
        mean: Any = 0.0,
        std: Any = 1.0,
    ) -> None:
        super().__init__()
        self.classifier = classifier  # first, since its weights declare the type of the inputs
        device = device_of(classifier)
        self.denoiser = Denoiser(denoiser, sigma).to(device)
        example = torch.zeros(1, *self.denoiser.shape, device=device)
        self.mean = nn.Buffer(per_input("mean", mean, example).float())
        self.std = nn.Buffer(per_input("std", std, example).float())
        self.training = classifier.training

    def forward(self, x: Tensor) -> Any:
        clean = (self.denoiser(x) - self.mean) / self.std
        # An ONNX file means what ONNX Runtime computes.
        if is_its_graph(self.classifier):
            return self.classifier.original(clean)
        return self.classifier(clean)


def canonical(source: str | os.PathLike[str]) -> str:
    """A name on the hub, or an absolute path."""
    folder = Path(source).expanduser()
    return str(folder.resolve() if folder.is_dir() else source)


def folder_of(source: str | os.PathLike[str], *, download: bool = True) -> Path:
    """A folder as it is, or the local copy of a model on the hub. What only a stored file names is not downloaded."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    if folder.is_absolute():
        raise InputError(f"the denoiser's folder {source} is not on this machine; put it there, or name another")
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise _not_installed() from None
    patterns = [f"{part}{name}" for part in ("", "unet/", "scheduler/") for name in _FILES]
    with suppress(OSError, ValueError):
        return Path(snapshot_download(str(source), allow_patterns=patterns, local_files_only=True))
    if not download:
        raise InputError(f"the denoiser {source} is not on this machine; if you want it, run: hf download {source}")
    try:
        return Path(snapshot_download(str(source), allow_patterns=patterns))
    except Exception as error:  # the hub's client has many kinds
        raise InputError(f"the denoiser {source} is no folder, and the hub says: {first_line(error)}") from None


def digest(source: str | os.PathLike[str]) -> str:
    """Of all that is read, since a folder or a name can come to hold another model."""
    return sha256(*(file.read_bytes() for file in _files(source)))


def check_unchanged(source: str, recorded: str | None, *, download: bool) -> None:
    if digest(folder_of(source, download=download)) != recorded:
        raise InputError(f"the denoiser {source} is not the one that the claim was made for; restore that one")


def check_denoiser(settings: dict[str, Any]) -> None:
    """Any that stored `settings` name must be at hand, as it was."""
    if "denoiser" in settings:
        check_unchanged(settings["denoiser"], settings.get("denoiser_sha256"), download=False)


def _files(source: str | os.PathLike[str]) -> list[Path]:
    """As in `_FILES`. A pipeline keeps them in a folder for each of its parts, or all side by side."""
    folder = folder_of(source)
    unet, scheduler = (folder / part if (folder / part).is_dir() else folder for part in ("unet", "scheduler"))
    files = [part / name for part, name in zip((unet, unet, scheduler), _FILES, strict=True)]
    if missing := [file for file in files if not file.is_file()]:
        raise InputError(f"the denoiser {source} lacks {missing[0].name}; give a DDPM pipeline, saved as safetensors")
    return files


def _load(source: str | os.PathLike[str]) -> tuple[Any, Any]:
    """Only these two classes and safetensors are read, so that no code comes with a denoiser."""
    try:
        from diffusers import DDPMScheduler, UNet2DModel
    except ImportError:
        raise _not_installed() from None
    config_file, _, schedule_file = _files(source)
    try:
        config = json.loads(config_file.read_bytes())
        schedule = json.loads(schedule_file.read_bytes())
        is_plain = config.get("_class_name") == "UNet2DModel" and not config.get("num_class_embeds")
        if not is_plain or "beta_schedule" not in schedule or schedule.get("prediction_type", "sample") not in _KINDS:
            raise ValueError("it must be an unconditional UNet2DModel, with a schedule of betas")
        unet = UNet2DModel.from_pretrained(config_file.parent, use_safetensors=True, low_cpu_mem_usage=False)
        return unet, DDPMScheduler.from_config(schedule)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot read the denoiser {source}: {first_line(error)}") from None


def _not_installed() -> InputError:
    return InputError("a denoiser needs diffusers; run `pip install diffusers`, or install certlight's extra denoise")
