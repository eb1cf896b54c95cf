"""Skills are read as people write them, stay inside their folders, and outlast compaction."""

import itertools
from pathlib import Path

import pytest

from plainloop import Agent, SetupError, Skills, ToolSearch, tool
from plainloop.evals import check, replay
from plainloop.testing import ScriptedModel, call

BODY = "Always round refunds down to the yuan."
LOAD = call("load_skill", name="refunds")


def write(name, text):
    file = Path("skills", name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text.encode())


@pytest.fixture(autouse=True)
def refunds(isolated):
    front = "name: refunds\ndescription: How to refund.\nallowed-tools: refund"
    write("refunds/SKILL.md", f"---\n{front}\n---\n{BODY}\n")
    write("refunds/references/limits.md", "上限是 500 元。")


def skilled(replies, *tools, window=None):
    model = ScriptedModel(replies, context_window=window)
    return Agent(model, tools=[Skills("skills"), *tools], max_steps=100)


def results(agent):
    return [each.text for each in agent.model.requests[-1].messages if each.role == "tool"]


def test_a_skill_loads_in_three_stages():
    agent = skilled([LOAD, call("load_skill", name="refunds", file="references/limits.md"), "Ok."])
    result = agent.run("Refund A.")
    instructions = agent.model.requests[0].instructions
    assert "- refunds: How to refund." in instructions
    assert BODY not in instructions
    body, limits = results(agent)
    assert body.startswith(BODY)
    assert "references/limits.md" in body
    assert limits == "上限是 500 元。"
    assert BODY not in result.summary
    assert replay(agent, result.id)[0].same
    assert "load_skill" not in str([line.fixes for line in check(agent)])


@pytest.mark.parametrize(
    ("front", "listed"),
    [
        ("name: pdf\ndescription: Use when: a PDF comes", "pdf: Use when: a PDF comes"),
        ("description: >\n  Two\n\n  lines.\nname: 'pdf'", "pdf: Two lines."),
        ('description: "Say \\"hi\\""\nmetadata: {broken', 'other: Say "hi"'),
        ("name: 2024\r\ndescription: 处理发票\r\n  和收据", "2024: 处理发票 和收据"),
        ("description: [Beta] Fills forms", "other: [Beta] Fills forms"),
        ("description: " + "long " * 300, "other: " + "long " * 299),
    ],
)
def test_front_matter_is_read_as_people_write_it(front, listed):
    write("group/other/SKILL.md", f"\ufeff---\n{front}\n---\nBody\n---\nMore")
    agent = skilled("Hi.")
    agent.run("Hi.")
    assert f"- {listed}" in agent.model.requests[0].instructions


def test_a_broken_skill_is_named_and_costs_no_other(caplog):
    write("broken/SKILL.md", "No front matter.")
    agent = skilled([call("load_skill", name="broken"), "Sorry."])
    agent.run("Go.")
    assert "has no description" in caplog.text
    assert "Use one of: refunds." in results(agent)[0]


def test_a_missing_folder_is_an_error():
    with pytest.raises(SetupError, match="no folder"):
        Agent(ScriptedModel("Hi."), tools=[Skills("skils")]).run("Hi.")


def test_a_skill_reads_nothing_outside_its_folder_and_nothing_hidden(tmp_path):
    write("secret.txt", "hunter2")
    write("refunds/.env", "hunter2")
    secret = tmp_path / "skills" / "secret.txt"
    files = ["../secret.txt", str(secret), ".env", "references", "a\0b"]
    try:
        Path("skills/refunds/link.txt").symlink_to(secret)
        files.append("link.txt")
    except OSError:  # Windows allows links only with a privilege
        pass
    agent = skilled([[LOAD, *(call("load_skill", name="refunds", file=f) for f in files)], "Ok."])
    agent.run("Go.")
    body, *others = results(agent)
    assert body.endswith("can read: references/limits.md]")
    assert ["has no file" in text for text in others] == [True] * len(files)


def test_a_skill_lifts_no_approval(shop):
    refund = tool(shop.refund, requires_approval=True)
    agent = skilled([LOAD, call("refund", order_id="A", amount=1)], refund)
    assert agent.run("Refund A.").outcome == "pending"


def test_load_skill_stays_listed_behind_a_search():
    model = ScriptedModel("Hi.")
    Agent(model, tools=[ToolSearch([Skills("skills")])]).run("Hi.")
    assert "load_skill" in [spec.name for spec in model.requests[0].tools]
    assert "How to refund." in model.requests[0].instructions


@pytest.mark.parametrize("kept_in", ["thread", "history"])
def test_a_loaded_skill_outlasts_compaction_and_later_turns(kept_in):
    write("refunds/SKILL.md", f"---\ndescription: Refunds.\n---\n{'Be kind. ' * 150}{BODY}")
    page = tool(lambda number: f"page {number} " * 300, name="page", read_only=True)
    turn = [*(call("page", number=n) for n in range(12)), "Done."]
    script = iter([LOAD, "Loaded.", *turn * 3])

    def reply(request):
        return next(script) if request.tools else "A summary."

    agent = skilled(itertools.repeat(reply), page, window=4000)
    history = []
    for _ in range(4):
        options = {"thread": "t"} if kept_in == "thread" else {"history": history}
        result = agent.run("Go on.", **options)
        assert result.answer
        history = result.messages
    turns = [request for request in agent.model.requests if request.tools]
    assert len(turns) < len(agent.model.requests)
    copies = {sum(BODY in each.text for each in request.messages) for request in turns[1:]}
    assert copies <= {1, 2}


@pytest.mark.parametrize(
    "front",
    ['"description": One two', "  description: One two", 'description : "One\ntwo"'],
    ids=repr,
)
def test_any_valid_yaml_gives_the_description(front):
    write("other/SKILL.md", f"---\n{front}\n---\nText.")
    (agent := skilled(["Ok."])).run("Hi")
    assert "- other: One two\n" in agent.model.requests[0].instructions
