"""Seeded noise, and counting a network's votes under it in bounded memory."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from certlight.certify.devices import upload
from certlight.certify.smoothing.forward import Forward
from certlight.certify.smoothing.noise import Noise


class NoiseStream:
    """An endless sequence of draws that depends on `seed` and `key`, and not on how many are taken at a time."""

    def __init__(
        self,
        noise: Noise,
        shape: Sequence[int],
        device: torch.device,
        seed: int,
        key: Sequence[int],
        scale: Tensor | None = None,
    ) -> None:
        # Hashed, because torch's CPU generator keeps 32 bits of a seed, and training may use the plain seed.
        state = np.random.SeedSequence(seed, spawn_key=key).generate_state(1, np.uint64)
        self._generator = torch.Generator(device).manual_seed(int(state[0]))
        self._noise, self._scale = noise, None if scale is None else scale.float()
        self._block = (min(64, max(1, 2**18 // math.prod(shape))), *shape)
        self._ready = torch.empty((0, *shape), dtype=torch.float32, device=device)

    def peek(self, draws: int) -> Tensor:
        """The next draws, which stay the next until `advance`."""
        blocks = math.ceil((draws - len(self._ready)) / self._block[0])
        if blocks > 0:
            fresh = [self._noise.draw(self._block, self._ready.device, self._generator) for _ in range(blocks)]
            fresh = fresh if self._scale is None else [block * self._scale for block in fresh]
            self._ready = torch.cat([self._ready, *fresh])
        return self._ready[:draws]

    def advance(self, draws: int) -> None:
        self._ready = self._ready[draws:]


class Poll:
    """The votes on a few images. `streams` holds one stream for each image, or one that they all share."""

    def __init__(self, forward: Forward, x: Tensor, streams: list[NoiseStream]) -> None:
        self.pixels = x[0].numel()
        self._forward = forward
        self._centres = forward.centres(x)
        self._streams = streams
        self.on_draws: Callable[[int], None] = lambda _: None

    def __len__(self) -> int:
        return len(self._centres)

    def keep(self, wanted: np.ndarray) -> None:
        """Stop polling the images where the mask `wanted` is false."""
        self._centres = self._centres[upload(wanted.nonzero()[0], self._centres.device)]
        if len(self._streams) > 1:
            self._streams = [stream for stream, kept in zip(self._streams, wanted, strict=True) if kept]

    def count(self, draws: int) -> np.ndarray:
        """Votes under `draws` fresh draws: (images, classes + 1). The last column counts outputs that hold a NaN."""
        forward = self._forward
        counts = self._no_votes()
        while draws:
            step = min(draws, max(1, forward.batch_size // len(self._streams)))
            try:
                votes = self._votes(step)
            except torch.OutOfMemoryError:
                if forward.batch_size == 1:
                    raise
                forward.halve_batch()
                continue
            counts += votes
            for stream in self._streams:
                stream.advance(step)
            draws -= step
            self.on_draws(step * len(self))
        return counts.cpu().numpy()  # the only wait for the device

    def _no_votes(self) -> Tensor:
        return torch.zeros(len(self), self._forward.classes + 1, dtype=torch.int64, device=self._centres.device)

    def _votes(self, draws: int) -> Tensor:
        forward, streams = self._forward, self._streams
        noise = streams[0].peek(draws) if len(streams) == 1 else torch.cat([stream.peek(draws) for stream in streams])
        offsets = forward.offsets(noise).unflatten(0, (len(streams), draws)).expand(len(self), -1, -1)
        counts = self._no_votes()
        group = max(1, forward.batch_size // draws)
        ones = counts.new_ones(1).expand(group, draws)
        for centres, offset, row in zip(*(t.split(group) for t in (self._centres, offsets, counts)), strict=True):
            top, winner = forward(centres, offset).max(dim=1)  # a NaN anywhere comes out on top
            row.scatter_add_(1, winner.masked_fill_(top.isnan(), forward.classes).view(len(row), draws), ones)
        return counts
