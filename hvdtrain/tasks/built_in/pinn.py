"""A physics-informed network for Burgers' equation: u_t + u u_x = viscosity u_xx.

On x in [-1, 1] and t in [0, 1], with u(x, 0) = -sin(pi x) and u(+-1, t) = 0.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.errors import InputError
from hvdtrain.formats.source import Arrays, Field, Source
from hvdtrain.train.task import Task

_PLASTIC = 1.324717957244746  # Steps of its inverse powers cover a square evenly.


class Collocation(Source):
    """Points (x, t), each a function of its number. Half lie near x = 0, where the shock forms."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def read(self, start: int, stop: int) -> dict[str, np.ndarray]:
        number = np.arange(start, stop)
        x, t = ((0.5 + number[:, None] / np.array([_PLASTIC, _PLASTIC**2])) % 1).T
        x = 2 * x - 1
        return {"x": np.column_stack([np.where(number % 2, x**3, x), t])}


def exact_solution(x: np.ndarray, t: np.ndarray, viscosity: float) -> np.ndarray:
    """Returns the exact u at these points, by the Cole-Hopf transform and Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(120)
    shifted = np.pi * (x[:, None] - np.sqrt(4 * viscosity * t)[:, None] * nodes)
    exponents = -np.cos(shifted) / (2 * np.pi * viscosity)
    kernel = weights * np.exp(exponents - exponents.max(axis=1, keepdims=True))
    return -(np.sin(shifted) * kernel).sum(axis=1) / kernel.sum(axis=1)


def read_reference(path: str) -> tuple[np.ndarray, np.ndarray]:
    """Reads points and their values from a file whose rows hold x, then u at even times from 0 to 1."""
    try:
        table = np.loadtxt(path, comments=("%", "#"), ndmin=2, encoding="utf-8")
    except ValueError as error:
        raise InputError(f"{path} should have rows of x, then u at each time: {error}.") from None
    x, t = np.meshgrid(table[:, 0], np.linspace(0, 1, table.shape[1] - 1), indexing="ij")
    return np.column_stack([x.ravel(), t.ravel()]), table[:, 1:].ravel()


class RelativeL2(keras.Metric):
    def __init__(self) -> None:
        super().__init__(name="relative_l2")
        self.squares = self.add_variable(shape=(2,), initializer="zeros")

    def update_state(self, exact: tf.Tensor, found: tf.Tensor) -> None:
        sums = tf.stack([tf.reduce_sum((found - exact) ** 2), tf.reduce_sum(exact**2)])
        self.squares.assign_add(tf.cast(sums, self.squares.dtype))

    def result(self) -> tf.Tensor:
        return tf.sqrt(self.squares[0] / self.squares[1])


class Burgers(Task):
    """Trains a network to solve Burgers' equation.

    It is validated against the exact solution, or against reference files given as data.valid or data.test.
    """

    def __init__(
        self,
        layers: int = 5,
        width: int = 32,
        points: int = 1_000_000,
        viscosity: float = 0.01 / math.pi,
        condition_weight: float = 10.0,
    ) -> None:
        hidden = [keras.layers.Dense(width, "tanh", name=f"hidden_{index}") for index in range(layers)]
        super().__init__(
            keras.Sequential([keras.Input((2,)), *hidden, keras.layers.Dense(1, name="u")], name="burgers")
        )
        self._points, self._viscosity, self._condition_weight = points, viscosity, condition_weight
        self.metrics["relative_l2"] = RelativeL2()

    def open(self, split: str, files: list[str]) -> Source | None:
        if split == "train":
            return Collocation(self._points)
        if files:
            points, values = map(np.concatenate, zip(*map(read_reference, files), strict=True))
            return Arrays({"x": points, "y": values})
        if split != "valid":
            return None
        points = np.stack(np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 1, 21)), axis=-1).reshape(-1, 2)
        return Arrays({"x": points, "y": exact_solution(points[:, 0], points[:, 1], self._viscosity)})

    def build(self, fields: Mapping[str, Field]) -> None:
        if self.model.compute_dtype not in ("float32", "float64"):
            raise InputError("precision: second derivatives need float32 or float64.")

    def _u(self, x: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
        return self.model(tf.stack([x, t], axis=1))[:, 0]

    def loss(self, batch: dict[str, Any], training: bool) -> tuple[Any, ...]:
        x, t = tf.unstack(tf.cast(batch["x"], self.model.compute_dtype), axis=1)
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch([x, t])
                u = self._u(x, t)
            u_x, u_t = inner.gradient(u, [x, t])
        # Each point lends its x to the initial condition, and its t to the boundary.
        misses = {
            "residual": u_t + u * u_x - self._viscosity * outer.gradient(u_x, x),
            "initial": self._u(x, tf.zeros_like(t)) + tf.sin(math.pi * x),
            "boundary": self._u(tf.where(x < 0, -tf.ones_like(x), tf.ones_like(x)), t),
        }
        if "y" in batch and not training:
            self.metrics["relative_l2"].update_state(tf.cast(batch["y"], u.dtype), u)
        sums, count = {name: tf.reduce_sum(miss**2) for name, miss in misses.items()}, tf.size(x)
        total = sums["residual"] + self._condition_weight * (sums["initial"] + sums["boundary"])
        return total, count, {name: (term, count) for name, term in sums.items()}

    def emit(self, folder: Path) -> None:
        from matplotlib.figure import Figure

        axes, x = Figure(figsize=(6, 4), layout="constrained").subplots(), np.linspace(-1, 1, 401)
        for time in (0, 0.25, 0.5, 1):
            t = np.full_like(x, time)
            axes.plot(x, self.model(np.column_stack([x, t])), label=f"t = {time}")
            axes.plot(x, exact_solution(x, t, self._viscosity), "k:", linewidth=1)
        axes.set(xlabel="x", ylabel="u", title="The network, and the exact solution (dotted)")
        axes.legend()
        axes.figure.savefig(folder / "solution.png", dpi=110)  # type: ignore[union-attr]
