"""What a model is told of a parameter, what it may send, and what it reads back."""

import json
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import PurePosixPath
from typing import Annotated, Literal, NotRequired, Optional

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from typing_extensions import Doc, TypeAliasType, TypedDict

from plainloop import Agent, Media, Tool, tool
from plainloop.testing import ScriptedModel, call
from plainloop.tools.render import render

Text = Annotated[str, "The text"]


def taking(annotation, *default):
    def fn(value):
        return value

    fn.__annotations__ = {"value": annotation}
    fn.__defaults__ = default
    return tool(fn)


@pytest.mark.parametrize("default", [(), (None,)])
@pytest.mark.parametrize(
    "annotation",
    [
        Text,
        Optional[Text],  # noqa: UP045
        Annotated[str | None, "The text"],
        Annotated[Text | None, 5],
        Text | int,
        Annotated[str, Field(description="The text")] | None,
        Annotated[str | None, Field(description="The text")],
        Annotated[str, msgspec.Meta(description="The text")] | None,
        Annotated[str, Doc("The text")] | None,
        TypeAliasType("Alias", Text),
    ],
)
def test_a_description_is_on_the_parameter_once(annotation, default):
    schema = taking(annotation, *default).schema["properties"]["value"]
    assert schema["description"] == "The text"
    assert json.dumps(schema).count("The text") == 1


class AsModel(BaseModel):
    note: Text | None = None
    more: list["AsModel"] = []


class AsDict(TypedDict):
    note: NotRequired[Text]


class AsStruct(msgspec.Struct):
    note: Text


@dataclass
class AsDataclass:
    note: Text | None


@pytest.mark.parametrize("kind", [AsModel, AsDict, AsStruct, AsDataclass])
def test_fields_and_items_keep_their_descriptions(kind):
    schema = taking(dict[str, list[Annotated[kind, "One"]]]).schema["properties"]["value"]
    item = schema["additionalProperties"]["items"]
    assert item["description"] == "One"
    assert item["properties"]["note"]["description"] == "The text"


def test_several_descriptions_are_all_kept():
    def fn(value: Annotated[Text | None, "Outer"] = None):
        """Do it.

        Args:
            value: Documented
        """

    assert tool(fn).schema["properties"]["value"]["description"] == "Documented\nOuter\nThe text"


class Line(BaseModel):
    kind: Literal["line"]
    data: Annotated[str, "A path"]


class Points(BaseModel):
    kind: Literal["points"]
    data: list[tuple[int, dict[str, int]]] = Field(description="Pairs")


def test_the_members_of_a_union_keep_their_own_descriptions():
    options = taking(Line | Points).schema["properties"]["value"]["anyOf"]
    assert [each["properties"]["data"]["description"] for each in options] == ["A path", "Pairs"]


@pytest.mark.parametrize("number", [30, 1.5, "20260314"])
@pytest.mark.parametrize("kind", [timedelta, date, datetime | None])
def test_no_unit_is_guessed_for_a_bare_number(kind, number):
    with pytest.raises(ValueError, match="has no unit"):
        taking(dict[str, list[kind]]).validate({"value": {"a": [number]}})


def test_times_with_units_and_numbers_beside_them_pass():
    made = taking(tuple[timedelta, int, str, timedelta | int])
    found = made.validate({"value": ["PT5M", 5, "5", 5]})
    assert found == {"value": (timedelta(minutes=5), 5, "5", 5)}


def test_strings_of_json_are_decoded_only_where_no_string_fits():
    points = {"kind": "points", "data": json.dumps([json.dumps([1, '{"x": 2}'])])}
    sent = json.dumps([json.dumps(points), {"kind": "line", "data": "[1]"}])
    assert taking(list[Line | Points] | None).validate({"value": sent})["value"] == [
        Points(kind="points", data=[(1, {"x": 2})]),
        Line(kind="line", data="[1]"),
    ]
    assert taking(list[str] | str).validate({"value": '["a"]'}) == {"value": '["a"]'}
    assert taking(list).validate({"value": '["[1]"]'}) == {"value": ["[1]"]}
    for bad in ('["a"', "a", '{"a": 1}', "5"):
        with pytest.raises(ValueError, match="array"):
            taking(list[str]).validate({"value": bad})


TREE = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "kids": {"allOf": [{"$ref": "#/$defs/kids"}]}},
    "$defs": {"kids": {"type": ["array", "null"], "items": {"$ref": "#"}}},
}
trees = st.recursive(
    st.fixed_dictionaries({"text": st.sampled_from(["a", "[]", '{"text": "b"}'])}),
    lambda tree: st.fixed_dictionaries({"kids": st.lists(tree, max_size=3)}),
    max_leaves=6,
)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(trees, st.randoms())
def test_a_written_schema_gets_the_same_value_however_it_is_encoded(tree, random):
    def encode(value):
        if isinstance(value, str):
            return value
        if isinstance(value, list):
            value = [encode(item) for item in value]
        else:
            value = {name: encode(item) for name, item in value.items()}
        return json.dumps(value) if random.random() < 0.5 else value

    made = Tool("plant", "", TREE, lambda **arguments: None)
    assert made.validate({"kids": encode([tree])}) == {"kids": [tree]}


class Ticket(BaseModel):
    resolved: bool


@pytest.mark.parametrize(
    ("replies", "answer"),
    [
        (["Which order?"], "Which order?"),
        (['"Which order?"'], "Which order?"),
        (["42"], "42"),
        (['{"resolved": true}'], Ticket(resolved=True)),
        (['{"resolved": tr', '{"solved": true}', '{"resolved": true}'], Ticket(resolved=True)),
    ],
)
def test_an_answer_may_be_typed_or_plain(replies, answer):
    result = Agent(ScriptedModel(replies), output=Ticket | str, store=":memory:").run("Help")
    assert (result.answer, result.steps) == (answer, len(replies))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.array([["2026-03-14", "NaT"]], "M8[ns]"), [["2026-03-14T00:00:00.000000000", None]]),
        (np.array("2026-03", "M8[M]"), "2026-03"),
        (np.timedelta64(5, "ns"), "5 nanoseconds"),
        (np.array([3], "m8[M]"), ["3 months"]),
        (np.array([(90, 2.5)], [("wait", "m8[m]"), ("level", "f8")]), [["90 minutes", 2.5]]),
        ({np.datetime64("2026-03-14"): 1}, {"2026-03-14": 1}),
        (timedelta(minutes=90), "PT1H30M"),
        ([float("nan"), np.float32("inf"), -np.inf], ["NaN", "Infinity", "-Infinity"]),
        (["a\udc80", PurePosixPath("b\udc80")], ["a\\udc80", "b\\udc80"]),
    ],
)
def test_a_result_is_valid_json_and_keeps_its_units(value, expected):
    rendered = render({"value": value})
    assert rendered.is_json
    assert msgspec.json.decode(rendered.text) == {"value": expected}


def test_a_dict_with_nan_stays_a_dict():
    def mean():
        return {"mean": float("nan"), "count": 0}

    result = Agent(ScriptedModel([call("mean"), "None."]), tools=[mean], store=":memory:").run("Go")
    assert result.actions[0].result == {"mean": "NaN", "count": 0}


def test_an_iterator_in_a_result_is_not_lost_beside_an_odd_value():
    assert render({"rows": iter([1, 2]), "raw": b"\xff"}).text == '{"rows":[1,2],"raw":"_w=="}'


def test_an_image_inside_a_result_is_attached():
    image = Media(b"png", "image/png", "a.png")
    text, is_json, media = render({"total": 3, "charts": [image]})
    assert (json.loads(text), is_json) == ({"total": 3, "charts": [repr(image)]}, True)
    assert media == (image,)


class Payment(BaseModel):
    amount: float
    note: str = ""


class Transfer(msgspec.Struct):
    amount: float
    note: str = ""


@pytest.mark.parametrize("kind", [Payment, Transfer])
def test_a_number_inside_a_class_must_be_finite(kind):
    validate = taking(list[kind]).validate
    assert validate({"value": [{"amount": 1, "note": "nan"}]})["value"][0].note == "nan"
    for word in ("NaN", "-inf"):
        with pytest.raises(ValueError, match="finite"):
            validate({"value": [{"amount": word}]})


def test_one_text_for_two_parameters_reaches_both():
    def move(x: int, y: int):
        """Move.

        Parameters
        ----------
        x, y : int
            The target.
        """

    assert [f["description"] for f in tool(move).schema["properties"].values()] == [
        "The target."
    ] * 2
