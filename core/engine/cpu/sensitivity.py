"""A guess, from the weights and the update alone, at the errors that a layer feels most."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from .vectors import add_product, f32, inlined

DIRECTIONS = 18
_STRESS_RANGE = (0.5, 8.0)
_LINES_PER_DIRECTION = 8
_SAMPLED_LINES = 32
_FAINT = 1e-6
_TINY = 1e-36


class Side(NamedTuple):
    """An error e across a matrix's rows, or across its columns, is felt as stress·e, and most
    along the `directions`, which are orthonormal or zero."""

    stress: np.ndarray
    directions: np.ndarray


def guess_sides(weights: np.ndarray, update: np.ndarray) -> tuple[Side, Side]:
    """For rows and for columns. They are treated alike, since either may be the inputs."""
    by_row, by_column = _moments(weights)
    return _side(by_row, update.T), _side(by_column, update)


def _side(moments: np.ndarray, update: np.ndarray) -> Side:
    squares, kurtosis, mean = moments
    # Channels that carry large activations or gradients learn small weights with heavy tails.
    stress = kurtosis**0.65 / np.sqrt(squares)
    stress = np.clip(np.nan_to_num(stress / np.median(stress), nan=1), *_STRESS_RANGE)

    count = min(len(update), _SAMPLED_LINES)
    lines = np.empty((count + 2, stress.size), np.float32)
    sample = lines[2:]
    sample[:] = update[np.arange(count) * len(update) // count]
    sample /= abs(sample).max() or 1
    # Training moves busy channels less, so the size of a line's update says little about it.
    sample /= np.sqrt(np.square(sample).sum(0) + _FAINT)
    # After ReLU or GELU all inputs lean one way. Before them, weights lean against the mean input.
    lines[0], lines[1] = 1, mean / np.sqrt(np.square(mean).mean() + _TINY)
    lines *= stress**0.25
    # With few elements for each direction, clearing them would add more error than it saves.
    found = _orthonormalise(lines, min(DIRECTIONS, stress.size // _LINES_PER_DIRECTION), _FAINT)
    lines[found:] = 0
    return Side(stress, lines[:DIRECTIONS])


@inlined
def dot(left: np.ndarray, right: np.ndarray) -> Any:
    total = f32(0)
    for j in range(left.size):
        total = add_product(total, left[j], right[j])
    return total


@njit(nogil=True, cache=True, error_model="numpy")
def _moments(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's and each column's sum of squares. Then its kurtosis and its sum, in proportion,
    once columns and rows have been brought to one size."""
    rows, columns = weights.shape
    by_row, by_column = np.zeros((3, rows), np.float32), np.zeros((3, columns), np.float32)
    squares, fourths, sums = by_column[0], by_column[1], by_column[2]
    for i in range(rows):
        line = weights[i]
        by_row[0, i] = dot(line, line)
        for j in range(columns):
            squares[j] += line[j] * line[j]
    shrinks = f32(1) / np.sqrt(squares + f32(_TINY))
    even, seconds = np.empty(columns, np.float32), np.zeros(columns, np.float32)
    for i in range(rows):
        line = weights[i]
        for j in range(columns):
            even[j] = line[j] * shrinks[j]
        shrink = f32(1) / np.sqrt(dot(even, even) + f32(_TINY))
        total = fourth = f32(0)
        for j in range(columns):
            value = even[j] * shrink
            square = value * value
            total, fourth = add_product(total, value, f32(1)), add_product(fourth, square, square)
            sums[j] += value
            seconds[j] += square
            fourths[j] += square * square
        by_row[1, i], by_row[2, i] = fourth, total
    for j in range(columns):
        fourths[j] /= seconds[j] * seconds[j] + f32(_TINY)
    return by_row, by_column


@njit(nogil=True, cache=True)
def _orthonormalise(lines: np.ndarray, most: int, faint: float) -> int:
    """Gram-Schmidt in place, longest remainder first. Returns how many lines are not faint."""
    squares = np.empty(len(lines), np.float32)
    for index in range(len(lines)):
        squares[index] = dot(lines[index], lines[index])
    floor = faint * squares.max()
    for done in range(min(most, len(lines))):
        best = done + squares[done:].argmax()
        if not squares[best] > floor:
            return done
        unit, taken, shrink = lines[done], lines[best], f32(1 / np.sqrt(squares[best]))
        for j in range(unit.size):
            value = taken[j] * shrink
            taken[j] = unit[j]
            unit[j] = value
        for other in range(done + 1, len(lines)):
            line = lines[other]
            share = dot(line, unit)
            for j in range(unit.size):
                line[j] -= share * unit[j]
            squares[other] = dot(line, line)
    return min(most, len(lines))
