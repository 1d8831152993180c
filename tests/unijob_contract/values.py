"""A value of every kind that an argument may have."""

from __future__ import annotations

from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic

from unijob_contract.samples import Access, Colour, Line


class Customer(pydantic.BaseModel):
    name: str = pydantic.Field(alias="fullName")
    site: pydantic.HttpUrl | None = None
    lines: tuple[Line, ...] = ()
    anything: object = None


VALUES = [
    *[None, True, 0, -(2**70), 1.0, -0.0, float("nan"), float("inf"), "", "naïve ☃ \x00 \udcff", b"\x00\xff"],
    *[[1, [2]], (1, (2,)), {1}, frozenset({(1, 2)}), {"a": {"b": 1}}, {1: 2, None: 3, (4,): 5, "\udcff": 6}],
    *[{"$": "tuple", "v": [1]}, {"__type__": "datetime", "__value__": "2020-01-01"}],
    *[Decimal("1.10"), UUID(int=7), Path("a/b"), date(2026, 2, 28), time(1, 2, 3, 4), timedelta(-1, 2, 3)],
    *[datetime(2026, 1, 1), datetime(2026, 1, 1, tzinfo=UTC), time(1, tzinfo=timezone(timedelta(hours=2), "EET"))],
    datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    *[Colour.BLUE, Access.READ | Access.WRITE, Fraction(1, 3), Line("a", Colour.RED, [Line("b", Colour.BLUE)])],
    Customer(fullName="Ada", site="https://example.org/a", lines=[Line("c", Colour.RED)], anything=(Decimal(1),)),
]
