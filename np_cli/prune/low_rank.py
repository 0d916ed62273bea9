"""A layer as two thinner ones, which pass on only the directions of its output that both vary and matter.

With C the covariance of the outputs and G = L L' the Gram matrix of their gradients, those are the leading
eigenvectors of L' C L, and the eigenvalues that are left out sum to the error (as in Zhang and others, 2015).
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from np_cli.models.onnx.layers import OnnxLayer
from np_cli.models.operators import Operator
from np_cli.prune.blocks import kernel_step
from np_cli.prune.graph import Draft, FloatGraph
from np_cli.prune.settings import Method
from np_cli.prune.statistics import Statistics

_UNSEEN = 0.2  # of the mean eigenvalue
_WIDEST = 2048  # of the side that is projected; the eigenvectors' time grows with the cube


@dataclass(frozen=True, eq=False)
class Factorable:
    layer: OnnxLayer
    count: int  # of its outputs, which as a rank means that it stays whole
    on_inputs: bool  # a linear layer that widens has its inputs projected, which is the same and quicker to find

    method = Method.LOW_RANK

    @property
    def width(self) -> int:
        return self.layer.fan_in if self.on_inputs else self.count

    def ranks(self) -> list[int]:
        """Those that take less work."""
        step, inputs = min(kernel_step(self.count), 16), self.layer.fan_in
        return [rank for rank in range(step, self.count, step) if rank * (inputs + self.count) < inputs * self.count]


def find_factorable(graph: FloatGraph, readers: Collection[OnnxLayer]) -> list[Factorable]:
    """`readers` may lose some of their inputs."""
    found = []
    for layer in graph.weighted:
        if layer.groups == 1 and not layer.head.attributes.get_int("transA", 0):
            outputs, is_linear = len(layer.rows()), layer.operator is Operator.LINEAR
            found.append(Factorable(layer, outputs, is_linear and layer.fan_in < outputs and layer not in readers))
    return [each for each in found if each.width <= _WIDEST and each.ranks()]


class Factors:
    def __init__(self, site: Factorable, statistics: Statistics) -> None:
        everything, root = np.arange(site.width), statistics.gradient_root()
        values, vectors = np.linalg.eigh(root.T @ statistics.covariance(everything, everything) @ root)
        ranks, values, vectors = site.ranks(), values[::-1].clip(min=0), vectors[:, ::-1]
        # Few rows leave directions empty that other samples will fill, as where only a class token is computed.
        values += _UNSEEN * min(site.width / statistics.rows, 1) ** 2 * values.mean()
        self._site, self._mean = site, statistics.mean.astype(np.float32)
        self._into, self._back = root @ vectors[:, : ranks[-1]], np.linalg.solve(root.T, vectors[:, : ranks[-1]]).T
        self.errors = {site.count: 0.0} | {rank: float(values[rank:].sum()) for rank in reversed(ranks)}

    def change(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """What that rank does to the projected tensor: a weight and a bias."""
        weight = self._into[:, :rank] @ self._back[:rank] - np.eye(len(self._mean), dtype=np.float32)
        return weight, -self._mean @ weight

    def apply(self, draft: Draft, rank: int, rows: np.ndarray, bias: np.ndarray) -> None:
        """The layer's own node becomes the second factor. `rows` and `bias` are its weights, as refitted."""
        layer = self._site.layer
        # A rotation gives the channels in between one size, so that one 8-bit range serves them all.
        rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((rank, rank), np.float32))[0]
        into, back = self._into[:, :rank] @ rotation, rotation.T @ self._back[:rank]
        if self._site.on_inputs:
            draft.add_layer_before(layer, into.T, -self._mean @ into)
            draft.set_weights(layer, rows @ back.T, bias + rows @ self._mean)
            return
        draft.add_layer_before(layer, into.T @ rows, (bias - self._mean) @ into)
        draft.set_weights(layer, back.T, self._mean, window=[1] * len((layer.weight_shape or ())[2:]))
