"""Schemas, names, roles and media, as each provider is sent them."""

import copy
import json
import re

import jsonschema_rs
import pytest
from formats import Server
from hypothesis import given, settings
from hypothesis import strategies as st
from provider import call, error

from plainloop import Agent, Media, Tool, tool
from plainloop.messages import ToolSpec
from plainloop.models.formats.schemas import FittedTools
from plainloop.models.providers import PROVIDERS

PDF = Media(b"%PDF /Type /Page ", "application/pdf", "a.pdf")
TEXT = {"type": "string"}


def fitted(schema, prefix="openai"):
    return FittedTools((ToolSpec("t", "", schema),), PROVIDERS[prefix]).specs[0].schema


def walk(schema):
    yield schema
    inner = [*schema.get("properties", {}).values(), *schema.get("anyOf", ())]
    for child in [*inner, *([schema["items"]] if "items" in schema else [])]:
        yield from walk(child)


leaves = st.sampled_from(
    [
        True,
        {},
        {"enum": ["a", 1, None]},
        {"const": 1, "description": "One."},
        {"type": "array"},
        {"type": ["array", "null"]},
        {"type": "integer", "anyOf": [{"minimum": 1}, {"maximum": -1}]},
        {"type": "array", "prefixItems": [TEXT, {"type": "number"}], "maxItems": 2},
    ]
)
fields = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.builds(lambda item: {"items": item}, inner),
        st.builds(lambda a, b: {"anyOf": [a, b]}, inner, inner),
        st.builds(lambda a: {"allOf": [a], "description": "All."}, inner),
        st.builds(lambda a: {"properties": {"type": a}, "required": ["type"]}, inner),
    ),
    max_leaves=5,
)


@settings(max_examples=200, derandomize=True)
@given(fields, fields, st.sampled_from(["anyOf", "oneOf", "allOf"]))
def test_any_schema_comes_out_as_the_strictest_provider_wants_it(first, second, union):
    schema = {union: [{"properties": {"a": first}}, {"properties": {"b": second}}]}
    original = copy.deepcopy(schema)
    sent = fitted(schema, "kimi")
    assert schema == original and jsonschema_rs.meta.is_valid(sent)
    assert sent["type"] == "object" and list(sent["properties"]) == ["a", "b"]
    for node in walk(sent):
        assert isinstance(node.get("type"), str) != ("anyOf" in node)
        assert ("items" in node) == (node.get("type") == "array")

    provider = PROVIDERS["kimi"]._replace(bare_schemas=True)
    [bare] = FittedTools((ToolSpec("t", "", schema),), provider).specs
    assert schema == original and jsonschema_rs.meta.is_valid(bare.schema)
    for node in walk(bare.schema):
        assert {*node} <= {
            "type",
            "anyOf",
            "description",
            "properties",
            "required",
            "items",
            "enum",
        }


def test_a_union_at_the_root_is_one_object_that_says_what_to_give():
    by_id = {"properties": {"kind": {"const": "id"}, "id": TEXT}, "required": ["kind", "id"]}
    by_url = {"properties": {"kind": {"const": "url"}, "url": TEXT}, "required": ["kind", "url"]}
    sent = fitted({"oneOf": [{"$ref": "#/$defs/id"}, by_url], "$defs": {"id": by_id}})
    assert (list(sent["properties"]), sent["required"]) == (["kind", "id", "url"], ["kind"])
    assert [choice["const"] for choice in sent["properties"]["kind"]["anyOf"]] == ["id", "url"]
    assert sent["description"] == "Give (kind, id) or (kind, url)."


def test_a_description_beside_a_reference_is_kept():
    field = {"$ref": "#/$defs/a", "description": "The first."}
    sent = fitted({"properties": {"a": field}, "$defs": {"a": TEXT}}, "gemini")
    assert sent["properties"]["a"] == {
        "description": "The first.",
        "anyOf": [{"$ref": "#/$defs/a"}],
    }


@pytest.mark.parametrize("prefix", ["openai", "kimi"])
@pytest.mark.parametrize("place", ["#/definitions/Day%20of", "#/anyOf/0/properties/start"])
def test_a_reference_to_anywhere_points_into_defs(prefix, place):
    day = {"type": "string", "format": "date"}
    choice = {"properties": {"start": day, "end": {"$ref": place}}}
    sent = fitted({"anyOf": [choice], "definitions": {"Day of": day}}, prefix)
    [name] = sent["$defs"]
    assert sent["properties"]["end"] == {"$ref": f"#/$defs/{name}"}
    assert sent["$defs"][name] == day and "definitions" not in sent


def test_a_type_that_extends_another_keeps_its_fields():
    pet = {"allOf": [{"$ref": "#/$defs/base"}, {"properties": {"name": TEXT}}]}
    base = {"properties": {"id": TEXT}, "required": ["id"]}
    sent = fitted({"properties": {"pet": pet}, "$defs": {"base": base}}, "kimi")
    assert sent["properties"]["pet"]["properties"] == {"id": TEXT, "name": TEXT}
    assert sent["properties"]["pet"]["required"] == ["id"]

    base["properties"]["parent"] = pet
    assert fitted({"properties": {"pet": pet}, "$defs": {"base": base}}, "kimi")["properties"]


def test_a_pattern_that_not_every_engine_reads_goes_into_words():
    given = {"mail": {"pattern": "^(?!x).+$"}, "pattern": TEXT | {"pattern": "^(?:a|b)$"}}
    assert fitted({"properties": given})["properties"] == {
        "mail": TEXT | {"description": "(pattern: ^(?!x).+$)"},
        "pattern": given["pattern"],
    }


@pytest.mark.parametrize(
    ("name", "refusal", "requests"),
    [
        ("gemini:m", "function_declarations[0].parameters.properties[n].enum: only for STRING", 2),
        ("m", "Invalid schema for function 'f': unknown format", 3),
        ("m", "JSON schema conversion failed: Pattern must start with '^'", 3),
    ],
)
def test_a_refused_schema_is_sent_bare(provider, name, refusal, requests):
    node = {"properties": {"next": {"$ref": "#/$defs/node"}}}
    given = {
        "n": {"enum": [1, 2], "description": "Stars."},
        "url": {"type": ["string", "null"], "format": "uri"},
        "node": {"$ref": "#/$defs/node", "description": "The first."},
    }
    schema = {"properties": given, "$defs": {"node": node}, "additionalProperties": False}
    provider.say(lambda request: error(400, refusal) if "$ref" in str(request) else "Done.")
    agent = Agent(provider.model(name, retries=0), tools=[Tool("f", "F.", schema, dict)])
    assert agent.run("Go").answer == "Done." and len(provider.requests) == requests
    assert provider.requests[-1]["tools"][0]["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "n": {"type": "integer", "description": "Stars. (enum: [1, 2])"},
            "url": TEXT | {"description": '(format: "uri")'},
            "node": {
                "type": "object",
                "properties": {"next": {"type": "object"}},
                "description": "The first.",
            },
        },
    }


def test_arguments_are_validated_against_the_original(provider):
    schema = {"type": "object", "properties": {"a": TEXT, "b": TEXT}}
    schema["anyOf"] = [{"required": ["a"]}, {"required": ["b"]}]
    ran = []
    provider.say(call("find"), call("find", b="x"), "Done.")
    Agent(provider.model(), tools=[Tool("find", "Find.", schema, lambda **k: ran.append(k))]).run(
        "Go"
    )
    assert "anyOf" not in provider.requests[0]["tools"][0]["function"]["parameters"]
    assert ran == [{"b": "x"}]


def test_names_that_a_provider_refuses_are_changed_there_and_back(provider, go):
    ran = []

    @tool(name="12306_search")
    def search(起点: str, 终点: str) -> str:
        """Find trains."""
        ran.append((起点, 终点))
        return "G1"

    def use_it(request):
        function = request["tools"][0]["function"]
        keys = function["parameters"]["required"]
        assert all(
            re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) for name in [function["name"], *keys]
        )
        assert function["parameters"]["properties"][keys[0]]["description"] == "起点"
        return call(function["name"], **dict(zip(keys, ["北京", "上海"], strict=True)))

    provider.say(use_it, "Done.")
    result = go(Agent(provider.model("gemini:m"), tools=[search]))
    assert ran == [("北京", "上海")] and "12306_search" in repr(result.actions)
    replayed = provider.requests[1]["messages"][2]["tool_calls"][0]["function"]
    made = use_it(provider.requests[0])
    assert replayed["name"] == made["name"]
    assert json.loads(replayed["arguments"]) == json.loads(made["arguments"])


@pytest.mark.parametrize(
    ("name", "refusals", "roles"),
    [
        ("vllm:google/gemma-3-12b-it", [], ["system", "user", "assistant", "user"]),
        ("m", ["Conversation roles must alternate"], ["system", "user", "assistant", "user"]),
        ("m", ["System role not supported"], ["user", "assistant", "user"]),
    ],
)
def test_roles_alternate_where_they_must(provider, name, refusals, roles):
    history = [("assistant", "Welcome."), ("user", "One.")]
    provider.say(*(error(400, refusal) for refusal in refusals), "Done.")
    agent = Agent(provider.model(name, retries=0))
    agent.run("Two.", history=[{"role": role, "content": text} for role, text in history])
    messages = provider.requests[-1]["messages"]
    assert [message["role"] for message in messages] == roles
    assert messages[-1]["content"] == "One.\n\nTwo."


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("gemini:m", {"type": "image_url", "image_url": {"url": PDF.url}}),
        ("mistral:m", {"type": "document_url", "document_url": PDF.url}),
    ],
)
def test_a_pdf_goes_in_the_part_that_the_provider_reads(provider, name, part):
    provider.say("Read.")
    Agent(provider.model(name)).run(["Read", PDF])
    assert provider.requests[0]["messages"][-1]["content"][1] == part


@pytest.mark.parametrize("tool_mode", ["native", "prompted"])
@pytest.mark.parametrize("name", ["m", "deepseek:deepseek-v4-pro"])
def test_a_note_stands_for_an_image_that_the_model_cannot_take(provider, name, tool_mode):
    @tool(read_only=True)
    def plot() -> Media:
        """Draw."""
        return Media(b"png", "image/png")

    refusal = error(400, "unknown variant `image_url`, expected `text`")
    provider.say(call("plot"), lambda request: refusal if "image_url" in str(request) else "Done.")
    agent = Agent(provider.model(name, tool_mode=tool_mode), tools=[plot])
    assert [agent.run("Go", thread="t").answer for _ in range(2)] == ["Done.", "Done."]
    assert b"image cannot be shown" in provider.bodies[-1]
    assert sum(b"image_url" in body for body in provider.bodies) == (name == "m")


@pytest.mark.parametrize("format", ["chat", "responses", "messages"])
def test_a_file_without_words_has_no_empty_text_beside_it(format):
    with Server(format) as server:
        server.say("Read.")
        Agent(server.model()).run([PDF])
    [request] = server.requests
    assert len(request.get("messages", request.get("input"))[-1]["content"]) == 1


def test_an_earlier_file_does_not_block_a_turn_that_is_joined_to_it(provider):
    provider.say("Hi")
    agent = Agent(provider.model("groq:gemma2-9b-it"))
    assert "takes no PDF" in agent.run(["Read", PDF], thread="t").summary
    assert agent.run("Never mind", thread="t").answer == "Hi"


@pytest.mark.parametrize(("name", "leads"), [("gpt-6.2-sol", True), ("gpt-6.1-sol", False)])
def test_instructions_go_where_they_are_cached(name, leads):
    with Server("responses") as server:
        server.say("Hi")
        Agent(server.model(f"openai:{name}"), instructions="The policy.").run("Go")
    [request] = server.requests
    assert ("The policy." in str(request["input"][0])) is leads
    assert ("The policy." in request.get("instructions", "")) is not leads


def test_each_thread_has_a_cache_key_of_its_own(provider):
    provider.say(lambda request: "Hi")
    agent = Agent(provider.model("mistral:m"))
    for user, thread in [("ann", "a"), ("ann", "a"), ("ann", "b"), ("bob", "c")]:
        agent.run("Go", user=user, thread=thread)
    keys = [request["prompt_cache_key"] for request in provider.requests]
    assert keys[0] == keys[1] and len(set(keys)) == 3 and "ann" not in "".join(keys)

    Agent(provider.model("mistral:m", prompt_cache_key="mine")).run("Go", thread="d")
    Agent(provider.model("deepseek:m")).run("Go", thread="e")
    assert [request.get("prompt_cache_key") for request in provider.requests[4:]] == ["mine", None]
