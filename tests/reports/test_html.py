"""The page, in real Chromium."""

import dataclasses
import io
import math
import runpy

import pytest
from PIL import Image, ImageStat
from support import EXAMPLES, culprit_lines, write_script

import samebits
from samebits.analysis.report import Experiment, Point
from samebits.experiments.check_outcome import FAILED, Check, Row
from samebits.experiments.variations import Variation
from samebits.intercept.launch import Program
from samebits.reports.html import notebook_html, report_html
from samebits.reports.markdown import report_markdown

CULPRIT = f"world_boxes.py:{culprit_lines(EXAMPLES / 'world_boxes.py')[0]} in compose"
MARKUP = "\"'><b id=intruder>{{ 6 * 7 }}</title></script><script>console.log('ran')</script><!--<script>&lt;"
OVERFLOWING = """[...document.querySelectorAll("body *:not(svg *)")]
    .filter((node) => node.getBoundingClientRect().right > innerWidth
      || (node.clientWidth && node.scrollWidth > node.clientWidth + 1 && node.tagName !== "svg"))
    .map((node) => node.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def report(world_boxes):
    return samebits.diff(*world_boxes)


def centre(page, selector):
    box = page.locator(selector).first.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def focus(page):
    return page.evaluate("document.activeElement.id")


def details(page):
    """What each point says when it is chosen."""
    return page.evaluate("chart.points.map((point) => { choose(point); return byId('detail').textContent; })")


def test_verdict_and_findings_come_before_the_chart(opened, report):
    page = opened(report_html(report))
    assert page.inner_text("h1") == f"DIVERGED {report.summary}"
    assert CULPRIT in page.inner_text(".finding") and page.locator(".finding:visible").count() == 1
    assert centre(page, "h1")[1] < centre(page, "#next")[1] < centre(page, ".finding")[1] < centre(page, "#chart")[1]
    assert abs(centre(page, "#detail")[1] - centre(page, "#chart")[1]) < 50
    page.click("summary")
    assert page.locator(".finding:visible").count() == len(report.findings)


def test_points_and_levels_lie_on_a_log_scale(opened, report):
    page = opened(report_html(report))
    float32, tf32 = (float(line.get_attribute("y1")) for line in page.locator(".level").all())
    (point,) = [point for point in report.points if point.position == report.findings[0].position]
    expected = float32 + (tf32 - float32) * (math.log2(point.distance) + 24) / 13
    assert tf32 < float32 and float(page.get_attribute(".chosen", "cy")) == pytest.approx(expected, abs=1.5)
    assert float(page.get_attribute(".chosen", "cx")) == pytest.approx(float(page.get_attribute(".flag circle", "cx")))
    for side in (0, 1):
        graded = sum(bool(point.own_errors[side]) for point in report.points)
        assert page.get_attribute(f"#chart .series-{side + 1}", "d").count("M") == graded > 10


def test_clicks_keys_and_drags(opened, report):
    page = opened(report_html(report))
    assert CULPRIT in page.inner_text("#detail")
    page.press("#chart", "Home")
    first = centre(page, ".chosen")
    page.click(".flag circle", force=True)
    assert CULPRIT in page.inner_text("#detail")
    page.mouse.click(*first)
    detail = page.inner_text("#detail")
    assert all(words in detail for words in ("module stem", "x = self.stem(crops).relu()", "Rounding the operands"))
    page.keyboard.press("ArrowRight")
    assert "relu" in page.inner_text("#detail h3") and "inherited from TF32 in convolution" in page.inner_text(
        "#detail"
    )

    page.mouse.move(*first)
    page.mouse.down()
    page.mouse.move(first[0] + 150, first[1])
    page.mouse.up()
    assert page.locator(".flag").count() == 0
    page.click(".finding button")
    assert page.locator(".flag").count() == 1 and CULPRIT in page.inner_text("#detail")
    assert focus(page) == "chart"
    page.click("#whole")
    assert focus(page) == "whole" and page.get_attribute("#whole", "aria-disabled") == "true"
    page.click("#legend button")
    assert page.get_attribute("#chart .series-0", "d") == ""


def test_the_keyboard_zooms_and_keeps_the_zoom(opened, report):
    page = opened(report_html(report))
    spans = []
    for key in ("0", "+", "+", "Home", "ArrowRight", "End", "-"):
        page.press("#chart", key)
        spans.append(page.evaluate("range[1] - range[0]"))
        assert page.locator(".chosen").count() == 1
    assert spans[0] > spans[1] > spans[2] == spans[3] == spans[4] == spans[5] < spans[6]


def test_each_point_has_its_own_evidence_and_names_its_source(opened, report):
    page = opened(report_html(report))
    said = details(page)
    (jump,) = [text for text in said if text.startswith("sub,")]
    assert "inherited from finding 1, and magnified here" in jump and "Rounding" not in jump
    assert "inherited from finding 1." in said[-1] and "nearer the truth" not in said[-1]
    assert sum(report.findings[0].evidence in text for text in said) == 1
    page.click("#detail button")
    assert CULPRIT in page.inner_text("#detail") and focus(page) == "chart"


def test_every_pass_of_a_blamed_line_says_so_and_the_chart_has_steps(opened, tmp_path):
    program = write_script(tmp_path, (EXAMPLES / "latent_search.py").read_text().replace("range(150)", "range(30)"))
    paths = tmp_path / "a.bits", tmp_path / "b.bits"
    with samebits.record(paths[0]):
        runpy.run_path(str(program))
    with samebits.record(paths[1]), samebits.emulate("reorder"):
        runpy.run_path(str(program))
    report = samebits.diff(*paths)
    page, first = opened(report_html(report)), report.findings[0]
    on_the_line = [text for text in details(page) if first.frames[0].source in text]
    assert first.cause == "unstable" and len(on_the_line) > 30
    assert all(f"inding 1: {first.title}" in text for text in on_the_line)
    assert any("inherited from earlier rounding" in text for text in details(page)[:5])
    labels = list(map(int, page.locator("#chart .step").all_text_contents()))
    assert labels == list(range(0, 30, labels[1])) and report.growth.steps == 30


def test_two_implementations_stand_side_by_side(opened, two_implementations):
    page = opened(report_html(two_implementations))
    left, right = page.locator(".finding:visible .side").all()[:2]
    assert "layer_norm" in left.inner_text() and "+ 1e-6" in right.locator(".named").inner_text()
    assert (
        left.bounding_box()["y"] == right.bounding_box()["y"] and left.bounding_box()["x"] < right.bounding_box()["x"]
    )
    assert page.inner_text(".standing") == "confirmed within 2 lines by experiment"
    assert [bar.locator(".alone").count() > 0 for bar in page.locator("#matched svg").all()] == [False, True]
    page.click("#matched summary")
    rows = page.locator("#matched tbody tr").all_inner_texts()
    assert all(words in rows[0] for words in ("x @ weight", "torch.mm(x, weight)", "equal"))
    assert any("layer_norm" in row and "rsqrt" in row and "equal" not in row for row in rows)


def test_only_a_fault_is_red(opened, report):
    refuted = dataclasses.replace(report.findings[0], experiment=Experiment(False, 1.0, 1.0))
    colours = []
    for changes in ({}, {"verdict": "rounding"}, {"findings": [refuted]}):
        page = opened(report_html(dataclasses.replace(report, **changes)))
        badge = page.eval_on_selector(".number", "node => getComputedStyle(node).backgroundColor")
        assert page.eval_on_selector(".flag circle", "node => getComputedStyle(node).fill") == badge
        colours.append(badge)
    assert colours[0] != colours[1] == colours[2] and page.inner_text(".standing") == "refuted by experiment"
    assert page.locator("#matched").count() == 0


def test_nothing_overflows_on_a_phone(opened, report, report_saying, two_implementations):
    name = "a_recording_with_a_very_long_name_" * 3
    rows = [Row(Variation("rerun", None), "identical", True), Row(Variation("float64", None), "identical", True)]
    rows.append(Row(Variation("tf32", None, True), "diverged", True, dataclasses.replace(report, labels=(name, name))))
    check = Check(Program(f"{name}.py", ()), None, None, None, rows, [])
    for subject in (report_saying(name), two_implementations, check):
        page = opened(report_html(subject))
        page.evaluate("document.querySelectorAll('details').forEach((node) => { node.open = true; })")
        for width in (390, 720):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(OVERFLOWING) == []
    assert "world_boxes.py:43" in page.inner_text("#variations")
    page.eval_on_selector("h1", "node => { node.style.width = '800px'; }")
    assert page.evaluate(OVERFLOWING)


def test_numbers_stay_whole_and_backticks_become_code(opened, report_saying):
    page = opened(report_html(report_saying("`eps` differs by 3e-7")))
    for part in ("h1", ".finding h3", "#results", "#detail > p"):
        assert (page.inner_text(f"{part} code"), page.inner_text(f"{part} .figure")) == ("eps", "3e-7")
    assert page.eval_on_selector(".figure", "node => getComputedStyle(node).whiteSpace") == "nowrap"


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_both_colour_schemes_are_legible_on_a_phone(opened, report, scheme):
    page = opened(report_html(report), scheme)
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    for part in ("h1", ".finding", "#chart"):
        pixels = ImageStat.Stat(Image.open(io.BytesIO(page.locator(part).first.screenshot())).convert("L"))
        darkest, lightest = pixels.extrema[0]
        assert (pixels.median[0] < 64 if scheme == "dark" else pixels.median[0] > 220) and lightest - darkest > 150


def test_recorded_text_stays_text(opened, report_saying):
    page = opened(report_html(report_saying(f"{MARKUP}\u202e\ud800 `{MARKUP}`")))
    assert page.locator("#intruder").count() == 0 and page.locator("script").count() == 2
    for part in ("h1", ".finding h3", ".finding pre", "#legend", "#detail pre", "#detail .place", "#results td", "li"):
        assert f"{MARKUP}\\u202e\\ud800" in page.inner_text(part)
    assert all(MARKUP in page.text_content(part) for part in (".side h4", ".lines", "#matched .bars", "#matched td"))
    page.press("#chart", "Home")
    assert "not measured" in page.inner_text("#detail")


def test_the_policy_would_stop_a_script_that_escaping_missed(opened, report):
    page = opened(report_html(report).replace("<main>", "<main><script>document.title = 'ran'</script>"))
    assert page.title().startswith("samebits") and "Content Security Policy" in opened.problems.pop()


def test_equal_runs_have_no_chart(opened, world_boxes):
    page = opened(report_html(samebits.diff(world_boxes[0], world_boxes[0])))
    assert page.inner_text("h1").startswith("IDENTICAL") and page.locator("#chart, .finding").count() == 0


def test_a_thinned_run_of_a_million_operations_is_a_small_page(opened, report):
    site = report.points[0].site
    points = [Point(333 * n, "aten.mm.default", site, 1e-7 * 1.005**n, (1e-7, 2e-7), None) for n in range(3000)]
    long_run = dataclasses.replace(report, points=points, operations=(10**6, 10**6), differing=10**6)
    html = report_html(long_run)
    page = opened(html)
    assert len(html) < 500_000 and page.locator("#chart *").count() < 100
    assert "3,000 of 1,000,000" in page.inner_text(".hint")
    assert CULPRIT in page.inner_text("#detail")  # although thinning passed over it
    page.press("#chart", "End")
    assert "operation 998,667" in page.inner_text("#detail")


def test_a_notebook_gets_working_frames_that_leave_it_alone(opened, report, report_saying):
    page = opened(f"<h1>mine</h1>{notebook_html(report)}{notebook_html(report_saying(MARKUP))}")
    assert page.evaluate("getComputedStyle(document.body).maxWidth") == "none"
    assert page.locator("iframe").count() == 2 and page.locator("#intruder").count() == 0
    assert CULPRIT in page.frames[1].inner_text("#detail") and MARKUP in page.frames[2].inner_text("#detail")


def test_a_check_has_a_table_and_a_chart_for_each_variation(opened, report):
    other = dataclasses.replace(
        report, verdict="rounding", labels=("plain", "reorder"), findings=[], points=report.points[:5]
    )
    convolutions = [finding for finding in report.findings if finding.line == 30]
    harmless = dataclasses.replace(report, labels=("plain", "ampere"), findings=convolutions, results=[])
    rows = [
        Row(Variation("rerun", None), FAILED, True, note=f"Traceback\n  {MARKUP}"),
        Row(Variation("reorder", None, True), "rounding", True, other),
        Row(Variation("ampere", None, True), "diverged", True, harmless),
        Row(Variation("tf32", None, True), "diverged", False, report),
        Row(Variation("float64", None, True), "not tried", False, note="no reason"),
    ]
    check = Check(Program("program.py", ()), None, None, None, rows, [])
    page = opened(report_html(check))
    assert page.locator("#variations tbody tr").count() == 5 and f"Traceback\n  {MARKUP}" in page.inner_text("main")
    assert "Seen under tf32" in page.inner_text(".finding") and page.locator(".flag").count() == 1
    assert CULPRIT in page.inner_text("#detail") and "program.py" in page.inner_text(".subject")
    page.click("#choices button:has-text('reorder')")
    assert page.get_attribute("#chart .series-0", "d").count("M") == 5 and page.locator(".flag").count() == 0
    page.click(".finding button")
    assert CULPRIT in page.inner_text("#detail")
    assert "| tf32 | what-if | diverged |" in report_markdown(check)
