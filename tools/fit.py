"""Fit the polynomials in src/lanes, and print each as a C table with its error.

Needs numpy and scipy. Each fit is a linear program that minimises the largest
weighted error on a grid. Coefficients are rounded to f32 one at a time, and the later
ones make up for the earlier.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linprog  # type: ignore[import-untyped]
from scipy.special import erfc, erfcx, exprel  # type: ignore[import-untyped]

Array = NDArray[np.float64]
Function = Callable[[Array], Array]

GRID_POINTS = 1000


@dataclass(frozen=True)
class Fit:
    """A polynomial that follows `target` from `low` to `high`."""

    name: str  # of the function that holds the table, after dnl_lane_
    target: Function
    low: float
    high: float
    degree: int
    fixed: tuple[float, ...] = ()  # the first coefficients, where they must be exact
    weight: Function | None = None  # multiplies the error; None makes it relative


def minimax(basis: Array, wanted: Array) -> Array:
    """Return the c that minimises max |basis @ c - wanted|."""
    # The solver's tolerance is about the size of our errors, so it gets an orthonormal basis and
    # only what least squares leaves over, scaled to 1.
    q, r = np.linalg.qr(basis)
    start = q.T @ wanted
    left = wanted - q @ start
    scale = np.abs(left).max()
    bound = -np.ones((len(left), 1))
    solution = linprog(
        np.append(np.zeros(len(start)), 1),
        A_ub=np.block([[q, bound], [-q, bound]]),
        b_ub=np.concatenate([left, -left]) / scale,
        bounds=(None, None),
    )
    return np.asarray(
        np.linalg.solve(r, start + scale * solution.x[:-1]), dtype=np.float64
    )


def solve(fit: Fit) -> tuple[list[float], float]:
    """Return the f32 coefficients, from the constant up, and their largest weighted error."""
    nodes = np.cos(np.pi * (np.arange(GRID_POINTS) + 0.5) / GRID_POINTS)
    x = fit.low + (fit.high - fit.low) * (nodes + 1) / 2
    weight = fit.weight(x) if fit.weight else 1 / np.abs(fit.target(x))
    basis = np.vander(x, fit.degree + 1, increasing=True) * weight[:, None]
    left = fit.target(x) * weight
    coefficients: list[float] = []
    for i in range(fit.degree + 1):
        exact = fit.fixed[i] if i < len(fit.fixed) else minimax(basis[:, i:], left)[0]
        coefficients.append(float(np.float32(exact)))
        left = left - coefficients[i] * basis[:, i]
    return coefficients, float(np.abs(left).max())


def tanh_series(z: Array) -> Array:
    """(tanh(r) - r) / r^3, at z = r^2."""
    r = np.sqrt(z)
    return np.asarray((np.tanh(r) - r) / r**3)


def atanh_series(z: Array) -> Array:
    """(2 atanh(u / 2) - u) / u^3, at z = u^2."""
    return np.asarray(sum((z / 4) ** i / (8 * i + 12) for i in range(20)))


def log_series(f: Array) -> Array:
    """(log(1 + f) - f) / f^2."""
    return np.asarray((np.log1p(f) - f) / f**2)


def log_weight(f: Array) -> Array:
    """What an error in log_series does to log(1 + f), relatively."""
    return np.asarray(f**2 / np.abs(np.log1p(f)))


def gelu_root(a: Array) -> Array:
    """The fifth root of the normal distribution's tail beyond a = |x|."""
    return np.asarray((erfc(a / np.sqrt(2)) / 2) ** 0.2)


def gelu_weight(a: Array) -> Array:
    """What an error in gelu_root does to gelu, with a floor that keeps it relative near 0."""
    return np.asarray(5 * gelu_root(a) ** 4 * np.maximum(a, 1))


def gelu_slope_factor(a: Array) -> Array:
    """gelu'(-a) / exp(-a^2 / 2)."""
    return np.asarray(erfcx(a / np.sqrt(2)) / 2 - a / np.sqrt(2 * np.pi))


FITS = [
    Fit("exp_chord", exprel, -0.3467, 0.3467, 5, (1,)),
    Fit("scaled_exp", np.exp, -0.6933, 0.6933, 7, (1, 1)),
    Fit("one_plus_decay", lambda r: np.exp(-r), -0.3467, 0.3467, 5, (1,)),
    Fit("tanh", tanh_series, 0, 0.1734**2, 1, (), lambda z: z),
    Fit("log", log_series, np.sqrt(0.5) - 1, np.sqrt(2) - 1, 7, (), log_weight),
    Fit("extended_log", atanh_series, 0, 0.3432**2, 3, (), lambda z: z),
    Fit("softplus", lambda e: np.log1p(e) / e, 0, 1, 8, (1,)),
    Fit("gelu", gelu_root, 0, 5.6, 8, (0.5**0.2,), gelu_weight),
    Fit(
        "gelu_slope",
        gelu_slope_factor,
        0,
        13.3,
        11,
        (0.5,),
        lambda a: np.exp(-a * a / 2),
    ),
]


def main() -> None:
    """Print every fit."""
    for fit in FITS:
        coefficients, error = solve(fit)
        table = ", ".join(f"{np.float32(c)!s}f" for c in coefficients)
        print(
            f"{fit.name} on [{fit.low:.4g}, {fit.high:.4g}], error {error:.2g}\n    {{{table}}}"
        )


if __name__ == "__main__":
    main()
