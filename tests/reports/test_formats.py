"""Markdown, and the options that choose a format."""

import dataclasses
import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import samebits
from samebits.commands import main
from samebits.reports.markdown import report_markdown
from samebits.reports.outline import outline_of

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PIECES = [
    *"`*_[]()<>!#|\\~&-+=:.$ \n\tx1",
    "```",
    "<b>",
    "[x](y)",
    "&lt;",
    "1. ",
    "    ",
    "@name",
    "#12",
    "a://b",
    "www.x",
    ":smile:",
]
ACTED_ON_BY_TRACKERS = re.compile(r"[@$]|://|www\.|#\d|:smile:")


def parsed(markdown):
    """The structure, and the text that is not code."""
    tokens = [each for token in PARSER.parse(markdown) for each in (token, *(token.children or ()))]
    structure = [token.type for token in tokens if token.type not in ("text", "code_inline")]
    return structure, [token.content for token in tokens if token.type == "text"]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join).filter(str.strip))
def test_recorded_text_never_changes_the_structure(report_saying, text):
    structure, words = parsed(report_markdown(report_saying(text)))
    assert structure == parsed(report_markdown(report_saying("plain")))[0]
    assert not any(map(ACTED_ON_BY_TRACKERS.search, words))


def test_recorded_text_is_kept(report_saying):
    text = "<b>*a*</b> [x](y) __init__ a_b | \\"
    markdown = report_markdown(report_saying(text))
    assert parsed(markdown)[1].count(text) >= 7
    assert parsed(text)[0] != parsed("plain")[0]


def test_the_report_is_short_and_names_the_line(world_boxes):
    report = samebits.diff(*world_boxes)
    markdown = report_markdown(report)
    assert markdown.startswith("**DIVERGED**") and "```python\nreturn torch.bmm(outer, inner)" in markdown
    assert '`with samebits.pin("float32")`' in markdown and len(markdown) < 3000
    assert markdown.count("###") == 1 < report_markdown(report, True).count("###") == len(report.findings)


def test_markdown_has_both_sides_the_experiment_and_a_librarys_callers(two_implementations, report_saying):
    markdown = report_markdown(two_implementations)
    assert re.search(r"^### 1\. .*, confirmed within 2 lines$", markdown, re.MULTILINE)
    assert "```python\nnormed = torch.nn.functional" in markdown and "```python\nnormed = centred" in markdown
    markdown = report_markdown(report_saying("name"))
    assert "called from name:2 in name" in markdown and "confirmed" not in markdown


def test_a_difference_says_whether_it_is_relative(world_boxes):
    relative = outline_of(samebits.diff(*world_boxes)).results[1]
    absolute = outline_of(samebits.diff(*world_boxes, metric="score", tolerance=0.01)).results[1]
    assert relative[3].endswith(" relative") and relative[4] == "1e-4 relative, exceeded"
    assert absolute[3].endswith(" absolute") and absolute[4] == "0.01 absolute, exceeded"


def test_results_that_are_left_out_are_counted(report_saying):
    report = report_saying("name")
    many = dataclasses.replace(report, results=report.results * 25)
    assert len(outline_of(many).results) == 11 and "10 of 25" in outline_of(many).more_results
    assert len(outline_of(many, True).results) == 26
    assert outline_of(many, True).more_results is outline_of(report).more_results is None


def test_three_recordings_are_titled_as_three(world_boxes, tmp_path):
    third = tmp_path / "third.bits"
    third.write_bytes(world_boxes[0].read_bytes())
    assert outline_of(samebits.diff(*world_boxes, third)).subject.startswith("3 recordings: plain, third and tf32")
    assert outline_of(samebits.diff(*world_boxes)).subject == "plain against tf32"


def test_a_page_goes_with_any_printed_format(world_boxes, tmp_path, capsys):
    page = tmp_path / "report.html"
    printed = []
    for option in ([], ["--markdown"], ["--json"]):
        page.write_text("an earlier report")
        assert main(["diff", *map(str, world_boxes), "--html", str(page), *option]) == 1
        assert page.read_text().startswith("<!doctype html>")
        printed.append(capsys.readouterr().out)
    assert printed[0].startswith("DIVERGED") and printed[1].startswith("**DIVERGED")
    assert json.loads(printed[2])["verdict"] == "diverged"


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["diff", "--html", "mine", "a.bits", "b.bits"], "not an .html file"),
        (["check", "--html", "mine", "argument"], "not an .html file"),
        (["diff", "a.bits", "b.bits", "--html", "."], "not a file's name"),
        (["diff", "a.bits", "b.bits", "--html", "missing/report.html"], "no folder missing"),
        (["diff", "a.bits", "b.bits", "--json", "--markdown"], "not allowed with"),
    ],
)
def test_a_bad_choice_is_refused_before_any_work(tmp_path, monkeypatch, capsys, words, says):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").write_text("a program or a recording")
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert says in capsys.readouterr().err and (tmp_path / "mine").read_text() == "a program or a recording"


@pytest.mark.parametrize("is_one_call", [False, True])
def test_each_sides_call_of_a_library_is_shown_if_they_differ(tmp_path, is_one_call):
    library, source = {}, "def norm(x, eps):\n    return x / (x.norm() + eps)\n"
    exec(compile(source, str(tmp_path / "site-packages" / "norms.py"), "exec"), library)

    def usual(eps=1e-5):
        return library["norm"](torch.ones(4), eps)

    def ported():
        return library["norm"](torch.ones(4), 1e-1)

    report = samebits.compare(usual, (lambda: usual(1e-1)) if is_one_call else ported)
    for text in (repr(report), report_markdown(report)):
        assert re.findall(r"called from \S+ in (\w+)", text) == ["usual", "ported"][: 2 - is_one_call], text
