"""Integers that are packed several to a word."""

import math

import numpy as np

from podserve.config.quantization import BITS, Scheme


def count_words(count: int, scheme: Scheme) -> int:
    """The int32s that hold so many of the scheme's codes."""
    return math.ceil(count * BITS[scheme.weights] / 32)


def unpack(words: np.ndarray, scheme: Scheme) -> np.ndarray:
    """A byte for each code, along the last axis, from the lowest bits of each word up."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if BITS[scheme.weights] == 8:
        return octets
    return np.stack([octets & 15, octets >> 4], axis=-1).reshape(*octets.shape[:-1], -1)


def signed_codes(unsigned: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Each less half of the range, in two's complement. Four bits stay in the low half of their byte."""
    return (unsigned ^ 128).view(np.int8) if BITS[scheme.weights] == 8 else unsigned ^ 8


def signed_zero_points(unsigned: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Likewise, as int8."""
    return (unsigned - 2 ** (BITS[scheme.weights] - 1)).view(np.int8)
