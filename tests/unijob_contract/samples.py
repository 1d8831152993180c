"""Classes for arguments."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from fractions import Fraction

import unijob


class Colour(enum.Enum):
    RED = "red"
    BLUE = (0, 0, 255)


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


@dataclass(frozen=True)
class Line:
    sku: str
    colour: Colour
    parts: list[Line] = field(default_factory=list)


unijob.register_type(Fraction, "fraction", encode=str, decode=Fraction)
