import json
from pathlib import Path

import pytest

from plainloop import Agent, SetupError
from plainloop.cli import main
from plainloop.evals import evaluate
from plainloop.evals.files import read_cases
from plainloop.testing import ScriptedModel

CASE = {
    "goal": "退款 A",
    "calls": [{"name": "refund", "arguments": {"on": "2027-01-02", "id": "007", "gift": "no"}}],
    "answer_contains": ["12:30"],
    "outcome": "done",
}
YAML = """
# a comment
- Goal: 退款 A
  calls:
    - name: refund
      arguments: {on: 2027-01-02, id: 007, gift: no}
  answer_contains: 12:30
  rubric:
  outcome: Done
"""
FLOOD = "- goal: x\n  facts:\n  - &a0 [x, x]\n" + "".join(
    f"  - &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.jsonl", f"\n{json.dumps(CASE, ensure_ascii=False)}\n \n"),
        ("c.json", json.dumps([CASE], indent=2)),
        ("c.json", json.dumps([CASE], indent="\t")),
        ("c.JSON", json.dumps(CASE, indent="\t")),
        ("c.YML", YAML),
    ],
)
def test_every_form_reads_the_same(name, text, encoding, newline):
    Path(name).write_text(text, encoding=encoding, newline=newline)
    assert read_cases(name) == read_cases([CASE])


def test_each_case_has_a_name_of_its_own():
    cases = read_cases([{"goal": goal} for goal in ("a", "a", "a (2)", "a")])
    assert [case.name for case in cases] == ["a", "a (2)", "a (2) (2)", "a (3)"]


GOOD = '{"goal": "Hi"}\n\n'


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("c.jsonl", " \n", "c.jsonl is empty"),
        ("c.yaml", "# none\n---\n", "c.yaml is empty"),
        ("c.jsonl", GOOD + '{"goal": "Hi"', "c.jsonl, line 3: not valid JSON"),
        ("c.jsonl", GOOD + '{"gaol": "Hi"}', "line 3, field gaol: .* write goal"),
        ("c.jsonl", GOOD + '{"outcome": "done"}', "line 3: .*goal"),
        ("c.jsonl", GOOD + '{"goal": " "}', "line 3, field goal: it is empty"),
        ("c.jsonl", GOOD + '"Hi"', "line 3: a case must be an object"),
        ("c.jsonl", '{"goal": "a", "goal": "b"}', "line 1: .*goal is given twice"),
        ("c.jsonl", '{"goal": "a", "outcome": "ok"}', "field outcome: .*done, pending"),
        ("c.jsonl", '{"goal": "a", "calls": [{"name": "x", "args": {}}]}', r"calls\[0\].args"),
        ("c.jsonl", '{"goal": "a", "calls": [{"name": 1}]}', r"field calls\[0\].name"),
        ("c.jsonl", '{"goal": "a", "calls": {"name": "x", "result": 1, "error": "e"}}', "only one"),
        ("c.jsonl", '{"goal": "a", "never_calls": ["refunds"]}', "write 'refund'"),
        ("c.jsonl", '{"goal": "a", "never_calls": ["Look_Up"]}', "write 'lookup'"),
        ("c.jsonl", '{"goal": "a", "history": [{"role": "x"}]}', "field history"),
        ("c.jsonl", '{"query": "a", "facts": ["b"], "expected": ["c"]}', "field expected"),
        ("c.jsonl", '{"query": "a", "facts": ["b"], "expected": ["b"]}', "memory="),
        ("c.jsonl", "[" * 100_000, "line 1"),
        ("c.json", "[" * 100_000, "line 1"),
        ("c.json", "[]", "c.json is empty"),
        ("c.json", '[\n{"goal": "a"},\n\n{"gaol": "b"}]', "line 4, field gaol"),
        ("c.json", '[\n{"goal": "a"}\n{"goal": "b"}]', "line 3: not valid JSON"),
        ("c.json", '[{"goal": "a"},\n{"goal": "a", "goal": "b"}]', "line 2: .*given twice"),
        ("c.yaml", "- goal: a\n- goal: b\n  never_call: x", "line 3, field never_call"),
        ("c.yaml", "- goal: a\n  calls:\n  - name: x\n    reslt: 1", r"line 4, field calls\[0\]"),
        ("c.yaml", "- goal: a\n  goal: b", "goal is given twice"),
        ("c.yaml", "- goal: a\n- goal: b: c", "line 2: not a YAML list"),
        ("c.yaml", "- goal: !!python/name:len", "line 1"),
        ("c.yaml", FLOOD, "more than 1,000,000 values"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_refused_before_any_request(shop, provider, name, text, problem):
    Path(name).write_text(text)
    with pytest.raises(SetupError, match=problem):
        evaluate(shop.agent(), name)
    assert not provider.requests


@pytest.mark.parametrize("before", ["", "- goal: First\r\n", '[{"goal": "First"}]'])
def test_an_exported_case_joins_a_yaml_file(before, tmp_path):
    goal = 'no: #退款 "007" \u2028 \x85 \ufffe 😀\n- 1e5'
    run = Agent(ScriptedModel("OK")).run(goal)
    (tmp_path / "c.yaml").write_bytes(before.encode())
    assert main(["export", "--cases", run.id, "--to", "c.yaml"]) == 0
    assert [case.goal for case in read_cases("c.yaml")] == ["First"] * bool(before) + [goal]


def test_json_keeps_its_escapes_and_takes_an_exported_case():
    goal = "😀 a/b \x7f " + "k" * 2000
    Path("c.json").write_text(json.dumps([{"goal": goal}]).replace("/", "\\/"))
    run = Agent(ScriptedModel("OK")).run("Second")
    assert main(["export", "--cases", run.id, "--to", "c.json"]) == 0
    assert [case.goal for case in read_cases("c.json")] == [goal, "Second"]


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("gbk", 2)])
def test_another_encoding_is_refused_by_name(encoding, line):
    Path("c.jsonl").write_text('{"goal": "a"}\n{"goal": "退款"}', encoding=encoding)
    with pytest.raises(SetupError, match=rf"c.jsonl is not UTF-8 text \(line {line}\): save it"):
        read_cases("c.jsonl")
