"""Brightness and contrast. For one image, x′ = clip(c·x + b) is a network with the two inputs b and c."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from certify.errors import InputError
from certify.exact.cascade import Cascade, Queries
from certify.exact.findings import Finding
from certify.exact.problem import Specification
from certify.exact.stages import Stages
from certify.graph.builder import Builder, Value
from certify.graph.graph import Graph, Node
from certify.graph.lowering import GraphModule, replay
from certify.graph.ops import Dense, ReLU
from certify.graph.values import Interval


class _Relit(GraphModule):
    """The model's outputs on one image, as a function of (b, c)."""

    def __init__(self, stages: Stages, image: Tensor) -> None:
        # Pixels of one value share their ReLUs, and an image has at most 256 values as a rule.
        levels, level = image.double().unique(return_inverse=True)
        builder, size = Builder((2,), image.device, torch.float64), (1, len(levels))
        x = builder.add(Dense, [Value(0, (1, 2))], size, weight=torch.stack([torch.ones_like(levels), levels], 1))
        for _ in range(2):  # clip(v) = 1 − ReLU(1 − ReLU(v))
            x = builder.scale(builder.add(ReLU, [x], size), -1.0, 1.0)
        pixels = builder.gather(x, level[None].cpu() + 1.0)
        head = builder.finish(pixels).nodes
        first = Node(replace(stages.graph.nodes[0].op, in_shape=head[-1].shape), (len(head) - 1,))
        tail = (Node(node.op, tuple(i + len(head) for i in node.inputs)) for node in stages.graph.nodes[1:])
        super().__init__(Graph((*head, first, *tail)))
        self.model, self.image = [stages.model], image  # in a list, so that it is not taken for a part of this module

    def lit(self, point: Tensor) -> Tensor:
        brightness, contrast = point.flatten().tolist()
        return (contrast * self.image.double() + brightness).clamp(0, 1).float()

    def original(self, x: Tensor) -> Tensor:
        return replay(self.model[0], self.lit(x)[None])


class Lighting(NamedTuple):
    brightness: tuple[float, float]
    contrast: tuple[float, float]

    @classmethod
    def of(cls, brightness: Sequence[float] | None, contrast: Sequence[float] | None) -> Lighting:
        return cls(_range("brightness", brightness, 0.0, "-0.1 0.1"), _range("contrast", contrast, 1.0, "0.8 1.2"))

    def ask(
        self, cascade: Cascade, image: Tensor, specification: Specification, seconds: float, minimise: bool
    ) -> Finding:
        """The finding for one image. Its counterexample is a relit image."""
        relit = _Relit(cascade.stages, image)
        box = Interval(*specification.rows.new_tensor(self).T[:, None])
        unchanged = box.lower.new_tensor([[0.0, 1.0]])
        cascade = replace(cascade, stages=Stages(relit, unchanged, strict=True, seed=cascade.stages.seed))
        key, limit = torch.zeros(1, dtype=torch.long, device=image.device), box.lower.new_tensor([seconds])
        (finding,) = cascade.run([Queries(key, unchanged, box, specification, limit)], minimise)
        return finding if finding.point is None else replace(finding, point=relit.lit(finding.point).cpu())


def _range(name: str, ends: Any, neutral: float, example: str) -> tuple[float, float]:
    ends = (neutral, neutral) if ends is None else ends
    two = isinstance(ends, Sequence) and len(ends) == 2 and all(isinstance(end, Real) for end in ends)
    if not two or not -1000 <= ends[0] <= neutral <= ends[1] <= 1000:
        raise InputError(f"{name} must be a low and a high number around {neutral:g}, such as {example}; got {ends}")
    return float(ends[0]), float(ends[1])
