import os
import socket
import sys
import time
from pathlib import Path

import pytest
from provider import call

from plainloop import Agent, Flow, Node, SetupError, ToolSearch, toolbox
from plainloop.service import RunService

linux = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap is for Linux")


@pytest.fixture
def work():
    Path("work").mkdir()
    Path("work/notes.txt").write_bytes("one\r\n第二\r\nthree\r\n".encode())
    return Path("work")


@pytest.fixture
def use(provider, work):
    """Have the model make one call, approve it if need be, and return what the model reads."""

    def run(name, options=None, **arguments):
        provider.say(call(name, **arguments), "Done.")
        agent = Agent(provider.model(), tools=toolbox.workspace(work, **(options or {})))
        result = agent.run("Work")
        if result.pending:
            agent.resume(result.id, approve=result.pending)
        return provider.results()[-1]

    return run


def test_reading_by_lines_and_searching(use, work):
    (work / ".env").write_text("three=secret")
    assert "2\t第二\n[More from first_line=3.]" in use(
        "read_file", path="notes.txt", first_line=2, lines=1
    )
    found = use("search_files", pattern="^(three|第)")
    assert "notes.txt:2: 第二\nnotes.txt:3: three" in found
    assert "secret" not in found


def test_a_search_says_what_it_could_not_search(use, work):
    (work / "sales.csv").write_bytes("id,名\n1,张三\n".encode("gbk"))
    (work / ".env").write_bytes(b"\xff")
    found = use("search_files", pattern="张三")
    assert "not UTF-8 text or are too large: sales.csv]" in found
    assert "no such file or folder" in use("search_files", pattern="one", path="note")


def test_an_edit_does_not_mix_encodings(use, work):
    (work / "sales.csv").write_bytes(before := "id,名\n".encode("gbk"))
    assert "not UTF-8" in use("edit_file", path="sales.csv", old="id", new="编号")
    assert (work / "sales.csv").read_bytes() == before


def test_file_tools_take_a_path_as_a_command_prints_it(use, work):
    assert "1\tone" in use("read_file", path="/workspace/notes.txt")
    assert "notes.txt" in use("list_files", path="/workspace")
    assert "Replaced" in use("write_file", path="/workspace/notes.txt", text="new")
    assert (work / "notes.txt").read_text() == "new"
    assert "outside" in use("read_file", path="/workspace/../notes.txt")


def test_an_edit_keeps_line_ends_and_must_match_once(use, work):
    use("edit_file", path="notes.txt", old="one\n第二", new="1\n2\n2")
    assert (work / "notes.txt").read_bytes() == b"1\r\n2\r\n2\r\nthree\r\n"
    assert "more than once" in use("edit_file", path="notes.txt", old="2", new="x")
    assert "not in the file" in use("edit_file", path="notes.txt", old="four", new="x")
    assert (work / "notes.txt").read_bytes() == b"1\r\n2\r\n2\r\nthree\r\n"


@linux
def test_a_command_has_no_network_environment_or_other_files(use, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "tok-123")
    outside = Path("outside.txt").resolve()
    outside.write_text("tok-456")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        command = (
            f"env; cat {outside} /proc/*/environ; echo >/dev/tcp/127.0.0.1/{port} || echo shut"
        )
        output = use("shell", command=command)
    assert "PATH=" in output
    assert "shut" in output
    assert "tok-" not in output


@linux
def test_secrets_stay_hidden_from_a_command_and_git_is_read_only(use, work):
    (work / "deep/.git").mkdir(parents=True)
    (work / "deep/.git/HEAD").write_text("main")
    (work / "deep/.git/config").write_text("url = https://me:tok-1@example.com/shop")
    (work / "deep/.env").write_text("tok-2")
    (work / "deep/plain.txt").hardlink_to(work / "deep/.env")
    (work / "link").symlink_to("deep/.env")
    command = "cat link deep/plain.txt deep/.env deep/.git/*; echo x >deep/.git/HEAD; rm deep/.env"
    output = use("shell", command=command)
    assert "main" in output
    assert "tok-" not in output
    assert (work / "deep/.git/HEAD").read_text() == "main"
    assert (work / "deep/.env").read_text() == "tok-2"


@linux
def test_a_store_inside_the_folder_is_hidden_under_any_name(provider, work):
    provider.say([call("inspect", command="cat runs*"), call("read_file", path="runs")], "Done.")
    Agent(provider.model(), tools=toolbox.workspace(work), store=work / "runs").run("Work")
    by_command, by_tool = provider.results()
    assert "SQLite" not in by_command
    assert "hidden" in by_tool


@linux
@pytest.mark.parametrize("folder", ["var", "var/state"])
def test_a_command_cannot_move_the_store_from_under_its_cover(provider, work, folder):
    move = call("shell", command=f"touch {folder}/new; mv {folder} moved")
    provider.say(move, call("inspect", command="grep -rl SQLite ."), "Done.")
    tools = toolbox.workspace(work, untrusted=False)
    Agent(provider.model(), tools=tools, store=work / "var/state/runs").run("Work")
    assert provider.results()[-1] == "[Exit status 1.]"
    assert (work / folder / "new").exists()


@linux
def test_looking_needs_no_approval_and_changes_nothing(provider, work):
    provider.say(
        call("inspect", command="wc -l notes.txt"),
        call("inspect", command="rm notes.txt"),
        call("shell", command="rm notes.txt"),
    )
    result = Agent(provider.model(), tools=toolbox.workspace(work)).run("Work")
    assert "3 notes.txt" in provider.results()[0]
    assert "Read-only file system" in provider.results()[1]
    assert [item.name for item in result.pending] == ["shell"]
    assert (work / "notes.txt").exists()


@linux
def test_a_timeout_ends_every_process(use, work):
    command = "setsid sh -c 'while :; do echo >>beats; sleep 0.02; done' & sleep 60"
    assert "ended after 1 seconds" in use("shell", {"timeout": 1}, command=command)
    size = (work / "beats").stat().st_size
    time.sleep(0.2)
    assert (work / "beats").stat().st_size == size


@linux
def test_output_is_bounded(use):
    output = use("inspect", command="head -c 20000000 /dev/zero | tr '\\0' a; echo END; exit 3")
    assert len(output) < 30_000
    assert "bytes left out" in output
    assert "END\n[Exit status 3.]" in output


@pytest.mark.parametrize("broken", [False, pytest.param(True, marks=linux)])
def test_without_a_working_bubblewrap_nothing_runs(use, work, monkeypatch, broken):
    Path("bin").mkdir()
    if broken:
        Path("bin/bwrap").write_text("#!/bin/sh\necho No permissions >&2; exit 1")
        Path("bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"))
    assert "apt install bubblewrap" in use("shell", command="echo >made")
    assert not (work / "made").exists()


def test_each_user_has_a_folder(provider):
    agent = Agent(provider.model(), tools=toolbox.workspace(lambda context: f"of/{context.user}"))
    provider.say(call("write_file", path="a.txt", text="mine"), "Done.")
    agent.run("Write", user="ann")
    assert Path("of/ann/a.txt").read_text() == "mine"
    for user in ("bob", "bob/../ann"):
        provider.say(call("read_file", path="a.txt"), "Done.")
        agent.run("Read", user=user)
        assert "mine" not in provider.results()[0]


def test_a_server_refuses_one_folder_for_everyone_unless_told(provider):
    tools = toolbox.workspace("work")
    member = Agent(provider.model(), name="coder", description="Codes.", tools=tools)
    for given in (tools, [ToolSearch(tools)], [member]):
        with pytest.raises(SetupError, match="shared=True"):
            RunService(Agent(provider.model(), tools=given))
    with pytest.raises(SetupError, match="shared=True"):
        RunService(Flow(Node("code", member)))
    RunService(Agent(provider.model(), tools=toolbox.workspace("work", shared=True)))


@pytest.mark.parametrize("make", [toolbox.workspace, toolbox.files])
@pytest.mark.parametrize(
    ("path", "told"),
    [("data.bin", "not UTF-8"), pytest.param("x" * 300, "too long", marks=linux, id="long")],
)
def test_a_binary_file_and_a_long_name_get_plain_errors(provider, work, make, path, told):
    (work / "data.bin").write_bytes("text".encode("utf-16-le"))
    provider.say(call("read_file", path=path), "Done.")
    Agent(provider.model(), tools=make(work)).run("Work")
    assert told in provider.results()[-1]
    assert str(work.resolve()) not in provider.results()[-1]
