from __future__ import annotations

import enum
from collections import Counter, namedtuple
from dataclasses import InitVar, dataclass, field
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NewType, TypedDict
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import unijob
from unijob._serialization.arguments import ArgumentCodec
from unijob.errors import UnreadableMessage
from unijob_contract.samples import Colour, Line

if TYPE_CHECKING:
    from nowhere import Missing


def codec(annotation=object):
    def function(value): ...

    function.__annotations__ = {"value": annotation}
    return ArgumentCodec("job", function)


def trip(value, annotation=object):
    encoded = codec(annotation).encode((value,), {}, 2**20)
    [[arrived], _] = codec(annotation).decode(encoded)
    return arrived


def shape(value):
    """Equal for two values only if their types, zones, signs and exponents are too."""
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(shape, value), key=repr)
    if isinstance(value, list | tuple):
        return type(value), [shape(each) for each in value]
    if isinstance(value, dict):
        return dict, [(shape(key), shape(each)) for key, each in value.items()]
    return type(value), repr(value)


offsets = st.timedeltas(timedelta(hours=-23), timedelta(hours=23))
zones = st.none() | st.sampled_from([UTC, ZoneInfo("Europe/Berlin")]) | st.builds(timezone, offsets)
texts = st.text(st.characters(exclude_categories=[])) | st.sampled_from(["$", "t", "v", "tuple", "object", "\ud800"])
leaves = st.one_of(
    *[st.none(), st.booleans(), st.integers(), st.integers(-(2**200), 2**200), st.floats(), texts, st.binary()],
    *[st.decimals(allow_nan=False), st.uuids(), st.builds(Path, texts), st.dates(), st.timedeltas()],
    *[st.times(timezones=zones), st.datetimes(timezones=zones), st.sampled_from(Colour)],
)


@st.composite
def leaf(draw):  # named, which keeps the reprs of the strategies below short
    return draw(leaves)


keys = st.recursive(leaf(), lambda inner: st.lists(inner, max_size=3).map(tuple) | st.frozensets(inner, max_size=3))
values = st.recursive(
    keys | st.sets(keys, max_size=3),
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.dictionaries(texts | keys, inner, max_size=4),
    ),
    max_leaves=15,
)
json_values = st.recursive(
    st.none() | st.integers(0, 9) | st.sampled_from(["object", "registered", "dict", "set", "datetime", "os:system"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["$", "t", "v", "x"]), inner),
)


@given(values)
def test_any_value_arrives_the_same(value):
    assert shape(trip(value, Colour)) == shape(value)


@given(json_values)
def test_any_json_is_a_value_or_a_serialization_error(data):
    try:
        [value], _ = codec(Line).decode(msgspec.Raw(msgspec.json.encode([[data], {}])))
    except unijob.SerializationError:
        return
    assert shape(trip(value, Line)) == shape(value)


@given(st.data())
def test_a_damaged_envelope_is_read_or_called_unreadable(data):
    text = bytearray(STORED.encode())
    text[data.draw(st.integers(0, len(text) - 1))] = data.draw(st.integers(0, 255))
    try:
        envelope = unijob.Envelope.loads(bytes(text))
    except UnreadableMessage:
        return
    assert unijob.Envelope.loads(envelope.dumps()).dumps() == envelope.dumps()


STORED = (
    '{"v":1,"id":"18f62dc49e0a7d774d41ad9566b494d4","job":"shop.send","queue":"mail","priority":2,'
    '"enqueued_at":"2026-12-30T10:00:00Z","run_at":"2026-12-30T10:05:00.250000Z","timeout":"PT30.5S","attempt":2,'
    '"failures":[0,1],"crashes":1,"arguments":[[{"$":"tuple","v":[1,{"$":"decimal","v":"1.10"}]}],{}]}'
)


def test_format_version_1_opens_and_is_written_the_same():
    envelope = unijob.Envelope.loads(STORED)
    assert (envelope.timeout, envelope.failures) == (timedelta(seconds=30.5), (0, 1))
    assert repr(codec().decode(envelope.arguments)) == "([(1, Decimal('1.10'))], {})"
    assert envelope.dumps() == STORED
    assert "1.10" not in repr(envelope)
    with pytest.raises(UnreadableMessage, match="format version 99"):
        unijob.Envelope.loads(STORED.replace('"v":1', '"v":99'))


class Options(TypedDict):
    colour: Colour


Shade = NewType("Shade", Colour)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        ("dict[str, list[Line | None]]", {"a": [Line("x", Colour.RED), None]}),
        ("tuple[Missing, Colour]", (1, Colour.RED)),
        (Annotated[list["Colour"], "not code"], [Colour.RED]),
        (Literal[Colour.RED], Colour.RED),
        (Options, {"colour": Colour.RED}),
        (Shade, Colour.RED),
    ],
)
def test_annotations_name_classes_at_any_depth(annotation, value):
    assert trip(value, annotation) == value


def test_each_parameter_has_its_own_annotation():
    def function(first: Missing, second: Colour, /, *lines: Line, named: Colour, **others: Line): ...

    args, kwargs = (1, Colour.RED, Line("a", Colour.RED)), {"named": Colour.BLUE, "first": Line("b", Colour.RED)}
    both = ArgumentCodec("job", function)
    assert both.decode(both.encode(args, kwargs, 2**20)) == (list(args), kwargs)
    with pytest.raises(unijob.SerializationError, match=r"first is of the type Colour.*Missing cannot be resolved"):
        both.encode((Colour.RED, Colour.RED), {"named": Colour.RED}, 2**20)


@dataclass
class Price:
    cents: int
    factor: InitVar[int] = 100
    label: str = field(init=False)

    def __post_init__(self, factor):
        self.cents *= factor
        self.label = f"{self.cents} c"
        self.factor = factor

    @cached_property
    def unsendable(self):
        return object()


class Doubled(pydantic.BaseModel, extra="allow"):
    number: int
    unset: int = 0
    _seen: int = 0

    @pydantic.field_validator("number")
    @classmethod
    def double(cls, number):
        return number * 2


def test_constructors_and_validators_do_not_run_twice():
    price, model = Price(3, 10), Doubled(number=2, more=(1,))
    assert price.unsendable
    model._seen = 5
    assert vars(trip(price, Price)) == {"cents": 30, "label": "30 c", "factor": 10}
    assert trip(model, Doubled) == model
    assert trip(model, Doubled).model_fields_set == {"number", "more"}


def test_a_class_may_move_and_gain_a_field_with_a_default():
    def load(fields):
        return codec(Line).decode(msgspec.json.encode([[{"$": "object", "t": "old:Line", "v": fields}], {}]))[0][0]

    red = {"$": "object", "t": "old:Colour", "v": {"name": "RED"}}
    assert load({"sku": "a", "colour": red}) == Line("a", Colour.RED)
    with pytest.raises(unijob.SerializationError, match="'colour' is missing"):
        load({"sku": "a"})


def test_a_message_cannot_name_a_class_that_the_annotation_does_not():
    for annotation, name in [
        (Line, "subprocess:Popen"),
        (object, "unijob_contract.samples:Line"),
        (str, "builtins:str"),
    ]:
        with pytest.raises(unijob.SerializationError, match="annotation does not name"):
            codec(annotation).decode(msgspec.json.encode([[{"$": "object", "t": name, "v": {}}], {}]))


class Sub(Line):
    pass


@dataclass
class Listed(list):
    pass


class Secret(pydantic.BaseModel):
    key: pydantic.SecretStr


class Summer(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=1)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [0, object()]}, r"value\[item 0\]\[1\] is of the type object.*register_type"),
        (Line("a", Colour.RED, [Line(bytearray(), Colour.RED)]), r"value\.parts\[0\]\.sku is of the type bytearray"),
        (Counter(), "subclass that would arrive as a dict"),
        (namedtuple("Point", "x")(1), "annotation does not name"),
        (enum.StrEnum("Unnamed", "a").a, "annotation does not name"),
        (Sub("a", Colour.RED), "annotation does not name"),
        (Listed(), "is a Listed that cannot be encoded"),
        ({1j: 1}, r"value \(in a key\) is of the type complex"),
        (Secret(key="hunter2"), r"value\.key is a SecretStr that cannot be encoded"),
        (datetime(2026, 1, 1, tzinfo=Summer()), "use zoneinfo"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_would_not_arrive_the_same_is_refused_with_its_path(value, message):
    with pytest.raises(unijob.SerializationError, match=message) as caught:
        trip(value, Line | Secret | Listed)
    assert "hunter2" not in str(caught.value)


def nested(levels, wrap):
    value = 1
    for _ in range(levels):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    "wrap", [lambda inner: [inner], lambda inner: {1: inner}, lambda inner: Line(inner, None, None)]
)
def test_100_levels_pass_and_101_do_not(wrap):
    assert trip(nested(100, wrap), Line) == nested(100, wrap)
    with pytest.raises(unijob.SerializationError, match="more than 100 levels"):
        trip(nested(101, wrap), Line)


def test_cycles_and_values_that_would_never_end_are_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(unijob.SerializationError, match="contains itself"):
        trip(loop)
    with pytest.raises(unijob.SerializationError, match="larger than 1,048,576 bytes"):
        trip(nested(90, lambda inner: [inner, inner]))  # 2**90 leaves


def test_the_size_limit_is_for_the_whole_envelope():
    @unijob.job
    def takes(text): ...

    size = len(takes.prepare("é" * 500).envelope().dumps().encode())
    unijob.configure("inline://", max_size=size + 8)  # a time on a whole second is shorter
    takes.enqueue("é" * 500)
    with pytest.raises(unijob.SerializationError, match="max_size"):
        takes.enqueue("é" * 510)


def test_registering_a_type_badly():
    with pytest.raises(unijob.ConfigurationError, match="belongs to Fraction"):
        unijob.register_type(complex, "fraction", encode=str, decode=complex)
    with pytest.raises(unijob.ConfigurationError, match="built in"):
        unijob.register_type(dict, "dict", encode=str, decode=dict)
