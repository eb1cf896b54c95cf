"""Cases in a CSV file, as people and spreadsheets save one."""

import csv
import io
from pathlib import Path

import pytest

from plainloop import Agent, SetupError
from plainloop.evals import evaluate
from plainloop.evals.files import read_cases
from plainloop.testing import ScriptedModel

ROWS = [
    ["goal", "calls", "answer_contains", "outcome", "never_calls"],
    ["退款 A; now, please", 'lookup\nrefund(id="007", gift=false)', "149.50\nA, B", "done", ""],
    ['Say "hi"', "", "", "", "refund, email"],
]
CALLS = [{"name": "lookup"}, {"name": "refund", "arguments": {"id": "007", "gift": False}}]
CASES = [
    {"goal": ROWS[1][0], "calls": CALLS, "answer_contains": ["149.50", "A, B"], "outcome": "done"},
    {"goal": 'Say "hi"', "never_calls": ["refund", "email"]},
]
EMPTY = [""] * 5


def saved(rows, delimiter=",", encoding="utf-8", name="cases.csv"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    Path(name).write_bytes(text.getvalue().encode(encoding))
    return name


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        [["Goal", "", "", "", ""], ["Support cases; May, 2027"], EMPTY, *ROWS],
        [ROWS[0], EMPTY, ROWS[1], [], ROWS[2], EMPTY, EMPTY],
        [["GOAL ", " Calls", "Answer contains", "Outcome", "neverCalls"], *ROWS[1:]],
        [["", note, *row, ""] for note, row in zip(["备注", "ask Li", ""], ROWS, strict=True)],
        [[*ROWS[0], "Remarks"], [*ROWS[1], "ok"], ROWS[0] + ["Remarks"], ROWS[2], [*EMPTY, "end"]],
    ],
)
def test_every_form_reads_the_same(rows, delimiter):
    assert read_cases(saved(rows, delimiter, "utf-8-sig")) == read_cases(CASES)


def test_rows_can_be_the_turns_of_one_case():
    rows = [["name", "turn", "goal", "answer_contains"], ["chat", "1", "Hi", ""]]
    rows += [["", "2", "Bye", "bye"], ["", "", "Alone", ""]]
    turns = ["Hi", {"goal": "Bye", "answer_contains": "bye"}]
    assert read_cases(saved(rows)) == read_cases(
        [{"name": "chat", "turns": turns}, {"goal": "Alone"}]
    )


def test_the_report_names_the_columns_that_were_not_read():
    file = saved([["goal", "Must say", "", ""], ["Hi", "hello", "", "149"]])
    report = evaluate(Agent(ScriptedModel(["Hi"])), file)
    assert "not read: Must say, column 4, which has no name." in str(report)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("问题,答案\n你好,好", "has no header"),
        (
            "goal,answer_contain\nHi,a",
            "line 1: there is no field 'answer_contain'; write answer_contains",
        ),
        ("goal,Expected answer\nHi,a", "write answer_contains"),
        ("goal,answer\nHi,a", "answer_contains for a check"),
        ("goal,Goal\nHi,a", "two columns are named goal"),
        ("goal,outcome\n\nHi, Li,done", "line 3: it has more cells"),
        ("goal,outcome,\nHi, Li,done", "line 2, field outcome: write one of"),
        ('goal,outcome\n"Hi,done\nBye,done', "line 2: not valid CSV"),
        ('goal,outcome\n"a\nb",done\n,done', "line 4: it has no goal"),
        ("goal;answer_contains\nHi;7,46342E+11", "line 2, field answer_contains: the spreadsheet"),
        ("goal,calls\nHi,refund(A1)", "line 2, field calls: .* is no call"),
        ("goal,calls\nHi,refund(id=open('x'))", "is no call"),
        ("goal,turn\nHi,1\nBye,3", "line 3: turn 3 does not follow"),
        ("goal,outcome\n", "is empty"),
    ],
)
def test_a_mistake_is_named(text, problem):
    Path("cases.csv").write_text(text, encoding="utf-8")
    with pytest.raises(SetupError, match=problem):
        read_cases("cases.csv")


def test_another_encoding_and_a_workbook_are_named():
    with pytest.raises(SetupError, match="save it as UTF-8"):
        read_cases(saved(ROWS, encoding="gbk"))
    with pytest.raises(SetupError, match="CSV UTF-8"):
        read_cases(saved(ROWS, name="cases.xlsx"))
