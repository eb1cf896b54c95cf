"""Values against hand-written schemas."""

import pytest

from plainloop import SetupError, Tool


def tool_taking(schema, **root):
    return Tool("t", "", {"properties": {"x": schema}, **root}, lambda x: x)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"pattern": r"^\p{L}+$"}, "杭州", "H2"),
        ({"pattern": r"^(?!x)\w+$"}, "ab", "xb"),
        ({"pattern": "^(a+)+$"}, "aaa", "a" * 5000 + "!"),
        ({"pattern": "^ORD-1$"}, "ORD-1", "ORD-1\n"),
        ({"items": [{"type": "number"}], "additionalItems": False}, [1], [1, 2]),
        ({"items": [{"type": "number"}, {"type": "string"}]}, [1, "a"], [1, 2]),
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"maximum": 5, "exclusiveMaximum": False}, 5, 6),
        ({"properties": {"a": {"required": True}, "b": {"required": False}}}, {"a": 1}, {"b": 1}),
        ({"type": "object", "properties": None, "required": None}, {}, 1),
        ({"type": "int"}, 1, "a"),
        ({"type": "ARRAY", "items": {"type": "any"}}, [1, "a"], 1),
        ({"required": ["a", "a"]}, {"a": 1}, {}),
        ({"const": None}, None, 1),
        ({"$ref": "#/$defs/count"}, 3, "three"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_value_is_checked_exactly(schema, good, bad):
    tool = tool_taking(schema, **{"$defs": {"count": {"type": "integer"}}})
    assert tool.validate({"x": good}) == {"x": good}
    with pytest.raises(ValueError, match=r"x(\.1)?: "):
        tool.validate({"x": bad})


@pytest.mark.parametrize(
    "schema",
    [{"type": "text"}, {"$ref": "#/nowhere"}, {"$ref": "urn:elsewhere"}, {"pattern": "("}],
    ids=str,
)
def test_a_bad_schema_is_refused_before_any_call(schema):
    with pytest.raises(SetupError, match="Correct the JSON Schema of t"):
        _ = tool_taking(schema).schema
