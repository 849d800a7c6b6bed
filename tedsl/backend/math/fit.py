"""Derives the constants of the math library.

`python -m tedsl.backend.math.fit` prints the text of `coefficients.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mpmath as mp

_NODES = 240
_REWEIGHTINGS = 40
_DIGITS = {32: 24, 64: 53}


@dataclass(frozen=True)
class Fit:
    """A polynomial that minimises the greatest of `weight(x) * (P(x) - function(x))`."""

    name: str
    formula: str
    function: Callable[[Any], Any]
    weight: Callable[[Any], Any]
    # Bits of the float -> (interval's start, its end, number of coefficients).
    sizes: dict[int, tuple[float, float, int]]


def _atanh_tail(z: Any) -> Any:
    return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z


FITS = (
    Fit(
        "EXP",
        "exp(r) = 1 + r + r^2 P(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / abs(mp.expm1(r)),
        {32: (-0.3467, 0.3467, 5), 64: (-0.3467, 0.3467, 10)},
    ),
    Fit(
        "LOG",
        "log(1 + f) = f + f^2 P(f)",
        lambda f: (mp.log1p(f) - f) / f**2,
        lambda f: f**2 / abs(mp.log1p(f)),
        {32: (-0.2929, 0.4143, 8)},
    ),
    Fit(
        "ATANH",
        "2 atanh(s) = 2 s + s^3 P(s^2)",
        _atanh_tail,
        lambda z: z / 2,
        {64: (0, 0.02944, 7)},
    ),
    Fit(
        "ATANH_SHORT",
        "The same, to the accuracy that a float32 power needs",
        _atanh_tail,
        lambda z: z / 2,
        {64: (0, 0.02944, 4)},
    ),
    Fit(
        "ATANH_LONG",
        "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2)",
        lambda z: (_atanh_tail(z) - mp.mpf(2) / 3) / z,
        lambda z: z**2 / 2,
        {64: (0, 0.02944, 7)},
    ),
    Fit(
        "SIN",
        "sin(r) = r + r^3 P(r^2)",
        lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.sinc(mp.sqrt(z)),
        {32: (0, 0.63, 3), 64: (0, 0.617, 6)},
    ),
    Fit(
        "COS",
        "cos(r) = 1 + r^2 P(r^2)",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        {32: (0, 0.63, 4), 64: (0, 0.617, 7)},
    ),
    Fit(
        "ATAN",
        "atan(r) = r + r^3 P(r^2)",
        lambda z: (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / mp.atan(mp.sqrt(z)),
        {32: (0, 1, 8), 64: (0, 1, 20)},
    ),
    Fit(
        "LOG_ERFC",
        "log(1 - erf(x)) = x P(x) - x",
        lambda x: mp.log(mp.erfc(x)) / x + 1,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        {32: (0, 4, 8), 64: (0, 6, 24)},
    ),
)


def minimax(fit: Fit, bits: int) -> tuple[list[float], float]:
    """The coefficients, lowest degree first, and their greatest weighted error.

    Lawson's iteration reweights a least-squares fit until its error is level. The coefficients are
    then rounded one at a time, so that those that follow make up for it.
    """
    start, end, count = fit.sizes[bits]
    angles = (mp.pi * (node + 0.5) / _NODES for node in range(_NODES))
    points = [start + (end - start) * (1 - mp.cos(angle)) / 2 for angle in angles]
    rows = [[fit.weight(x) * x**degree for degree in range(count)] for x in points]
    goals = [fit.weight(x) * fit.function(x) for x in points]

    def errors(coefficients: list[Any]) -> list[Any]:
        pairs = zip(rows, goals, strict=True)
        return [abs(mp.fdot(row, coefficients) - goal) for row, goal in pairs]

    def normal_equations(shares: list[Any]) -> tuple[Any, Any]:
        columns = list(zip(*rows, strict=True))
        scaled = [[a * b for a, b in zip(shares, each, strict=True)] for each in columns]
        gram = mp.matrix([[mp.fdot(a, b) for b in columns] for a in scaled])
        return gram, mp.matrix([mp.fdot(a, goals) for a in scaled])

    shares = [mp.mpf(1)] * _NODES
    for _ in range(_REWEIGHTINGS):
        misses = errors(list(mp.lu_solve(*normal_equations(shares))))
        total = mp.fdot(shares, misses)
        shares = [share * miss / total for share, miss in zip(shares, misses, strict=True)]

    gram, right = normal_equations(shares)
    rounded = []
    for degree in range(count):
        exact = mp.lu_solve(gram[degree:, degree:], right[degree:, 0])[0]
        with mp.workprec(_DIGITS[bits]):
            rounded.append(float(+exact))
        right -= gram[:, degree] * rounded[-1]
    return rounded, float(max(errors(rounded)))


def _hexadecimal(name: str, value: Any, bits: int) -> str:
    digits = f"{int(mp.ldexp(value, bits)):x}"
    lines = "".join(f'    "{digits[at : at + 80]}"\n' for at in range(0, len(digits), 80))
    return f"{name} = Fraction(int(\n{lines}, 16), 2**{bits})"


def main() -> None:
    print(
        '"""Constants of the math library, written by `fit.py`. Polynomials start at degree 0."""'
    )
    print("\nfrom fractions import Fraction\n")
    with mp.workprec(1400):
        print(_hexadecimal("LN2", mp.ln2, 128))
        print(_hexadecimal("LN10", mp.ln10, 128))
        print(_hexadecimal("TWO_OVER_PI", 2 / mp.pi, 1280))
    with mp.workprec(400):
        for fit in FITS:
            print(f"\n# {fit.formula}\n{fit.name}: dict[int, tuple[float, ...]] = {{")
            for bits, (start, end, _) in fit.sizes.items():
                coefficients, error = minimax(fit, bits)
                print(f"    # Relative error {error:.1e} on [{start}, {end}].")
                print(f"    {bits}: {tuple(coefficients)},")
            print("}")


if __name__ == "__main__":
    main()
