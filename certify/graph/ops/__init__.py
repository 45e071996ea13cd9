"""The graph's operations. Each class holds all that is known about one: forward, bounds, rounding and encoding.

Tensors have a leading batch dimension, and shapes leave it out.
"""

from certify.graph.ops.affine import Affine, Conv, Dense, Gather, Scale
from certify.graph.ops.base import Add, Op, Reshape
from certify.graph.ops.piecewise import MaxMin, MaxPool, Piecewise, Relaxation, ReLU, Tuning
