"""Test the HTML pages in headless Chromium, with the network disabled."""

import os
import re
import shutil

import pytest
from msgspec.structs import replace

from dldoctor.diagnosis.comparison import compare_runs
from dldoctor.diagnosis.log import JobParameters, diagnose_log, sort_by_lost_share
from dldoctor.records.log import LogRecord
from dldoctor.render import html
from dldoctor.render.charts.page import Charts, build_log_charts, build_run_charts
from dldoctor.reporting import Report
from dldoctor.results import Diagnosis, Gpu, Transfer, Verdict
from dldoctor.sources.logs import FieldNames, read_log
from dldoctor.video.benchmark import ranking
from dldoctor.video.benchmark.results import (
    BackendInfo,
    BenchmarkResult,
    Fault,
    ReadMeasurement,
    Recipe,
    ReencodeMeasurement,
    Sampling,
    Video,
)
from tests.helpers.factories import make_calls, make_loader, make_loop, make_process
from tests.helpers.html_runs import STACK_COSTS, generate_processes, make_random_waits, make_report
from tests.helpers.processes import ROOT

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="needs Chromium on PATH")

DESKTOP_WIDTH = 1200
MOBILE_WIDTH = 360
MARKUP = "\"'><img src=x onerror=alert(1)><!--<script>{{7*7}}&amp;"
ALL_CHARTS = ["step-times", "timeline", "flame", "scaling", "cores", "memory"]
ALL_SECTIONS = [
    "verdict",
    "findings",
    "step-times",
    "timeline",
    "stages",
    "flame",
    "slow-samples",
    "scaling",
    "ranks",
    "usage",
    "notes",
]
SAMPLE_LOG_PATH = ROOT / "sample_data" / "kinetics-slow.log"
# Counts the opaque pixels whose red and blue channels differ, which excludes the grey axes and labels.
COUNT_COLORED_PIXELS = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  let count = 0;
  for (let offset = 0; offset < data.length; offset += 4) {
    if (data[offset + 3] > 200 && Math.abs(data[offset] - data[offset + 2]) > 90) count++;
  }
  return count;
}"""


@pytest.fixture(scope="module")
def browser():
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=CHROMIUM_PATH, chromium_sandbox=not is_root, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture(scope="module")
def report():
    return make_report(*generate_processes())


@pytest.fixture
def open_page(browser, tmp_path):
    """Yield a function that opens a document. The test fails if a page logs an error or requests another URL."""
    path = tmp_path / "page.html"
    errors = []
    pages = []

    def record_console_error(message):
        if message.type == "error":
            errors.append(message.text)

    def record_unexpected_request(request):
        if request.url != path.as_uri():
            errors.append(request.url)

    def open_document(document, width=DESKTOP_WIDTH, color_scheme="light"):
        path.write_text(document, "utf-8")
        page = browser.new_page(viewport={"width": width, "height": 900}, color_scheme=color_scheme, offline=True)
        pages.append(page)
        page.on("console", record_console_error)
        page.on("pageerror", errors.append)
        page.on("request", record_unexpected_request)
        page.goto(path.as_uri())
        return page

    yield open_document
    for page in pages:
        page.close()
    assert errors == []


def wait_for_charts(page):
    """Wait until the visible charts are drawn, assert that no canvas is blank, and return the charts' kinds."""
    expect(page.locator("[data-chart]:not([data-drawn]):visible")).to_have_count(0, timeout=30_000)
    for canvas in page.locator("canvas:visible").all():
        assert canvas.evaluate(COUNT_COLORED_PIXELS) > 100
    return [chart.get_attribute("data-chart") for chart in page.locator("[data-drawn]:visible").all()]


def get_section_ids(page):
    return [section.get_attribute("id") for section in page.locator("section:visible").all()]


def fits_viewport_width(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def move_mouse(page, plot, x_fraction, y_fraction):
    """Move the mouse to the given fractions of the width and height of `plot`."""
    plot.scroll_into_view_if_needed()
    # The scroll event hides the tooltip, so let it fire before the mouse moves.
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
    box = plot.bounding_box()
    page.mouse.move(box["x"] + x_fraction * box["width"], box["y"] + y_fraction * box["height"], steps=3)


def drag_horizontally(page, plot, start_fraction, end_fraction):
    move_mouse(page, plot, start_fraction, 0.5)
    page.mouse.down()
    move_mouse(page, plot, end_fraction, 0.5)
    page.mouse.up()


def render_logs_page(*extra_records):
    """Return the page of the sample log and `extra_records`."""
    records = [read_log(str(SAMPLE_LOG_PATH), FieldNames(None, None)), *extra_records]
    diagnoses = sort_by_lost_share([diagnose_log(record, JobParameters()) for record in records])
    return html.render_logs_page(diagnoses, build_log_charts(diagnoses, {record.name: record for record in records}))


def make_benchmark_result():
    """Return a result in which pyav is fastest, decord returns incorrect pixels and cv is unavailable."""
    backends = [BackendInfo(name="cv", label="cv", unavailable="not installed")]
    measurements = []
    for name, cost_s in {"pyav": 0.05, "decord": 0.1}.items():
        backends.append(BackendInfo(name=name, label=name))
        for repeat in range(3):
            measurements.append(
                ReadMeasurement(backend=name, clip=0, repeat=repeat, cpu_s=cost_s, wall_s=cost_s, peak_memory_bytes=1)
            )
    video = Video(
        path=MARKUP, codec="h264", width=640, height=360, bytes=1, frames=9, frames_used=9, keyframe_interval=9
    )
    return BenchmarkResult(
        sampling=Sampling(),
        videos_found=1,
        videos=[video],
        backend_infos=backends,
        measurements=measurements,
        faults=[Fault(backend="decord", path=MARKUP, kind="wrong-pixels", detail=MARKUP)],
        recipe=Recipe(short_side=256, keyframe_interval=16, command="ffmpeg -i in.mp4 \\\n  out.mp4"),
        reencode_measurements=[
            ReencodeMeasurement(path=MARKUP, cpu_s_before=2, cpu_s_after=1, bytes_before=2, bytes_after=1)
        ],
    )


@pytest.mark.parametrize(("width", "color_scheme"), [(DESKTOP_WIDTH, "light"), (MOBILE_WIDTH, "dark")])
def test_full_report_layout(open_page, report, width, color_scheme):
    page = open_page(report.to_html(), width, color_scheme)

    assert wait_for_charts(page) == ALL_CHARTS
    assert get_section_ids(page) == ALL_SECTIONS
    expect(page.locator(".hero .fix")).to_have_text(report.diagnosis.findings[0].fix.replace("`", ""))
    expect(page.locator(".hero .fix")).to_be_in_viewport(ratio=1)
    assert fits_viewport_width(page)
    background_color = page.evaluate("getComputedStyle(document.body).backgroundColor")
    red_channel = int(re.search(r"\d+", background_color)[0])
    assert (red_channel < 64) == (color_scheme == "dark")


def test_user_text_is_escaped(open_page):
    report = make_report(*generate_processes(user_text=MARKUP), name=f"</title>{MARKUP}\x1b\udcff")
    notes = [*report.diagnosis.notes, f"</script>{MARKUP}" + "long" * 100]

    page = open_page(Report(replace(report.diagnosis, notes=notes), report.analysis).to_html(), MOBILE_WIDTH)

    assert wait_for_charts(page) == ALL_CHARTS
    assert page.locator("img").count() == 0
    for selector in (".page-header", "#stages", "#flame", "#slow-samples", "#ranks", "#notes"):
        expect(page.locator(selector)).to_contain_text(MARKUP)
    assert page.title().endswith(r"\x1b\udcff · dldoctor")
    assert fits_viewport_width(page)


def test_single_stall_in_million_steps(open_page):
    document = make_report(*generate_processes(1_000_000, ranks=1, stall_index=500_001, epochs=4, cores=2)).to_html()
    assert len(document.encode()) < 6e6
    page = open_page(document)
    wait_for_charts(page)
    tooltip = page.locator(".tooltip")
    plot = page.locator("#step-times .u-over").first
    caption = page.locator("#step-times .caption")

    move_mouse(page, plot, 0.501, 0.5)
    expect(tooltip).to_contain_text("30 s")

    initial_caption = caption.inner_text()
    drag_horizontally(page, plot, 0.501, 0.53)
    expect(caption).not_to_have_text(initial_caption)
    plot.dblclick()
    expect(caption).to_have_text(initial_caption)

    page.get_by_role("button", name="Longest wait").click()
    move_mouse(page, page.locator("#timeline .u-over"), 0.5, 0.9)
    expect(tooltip).to_contain_text("500,002")
    expect(tooltip).to_contain_text("epoch 3")
    expect(tooltip).to_contain_text("worker 1")


def test_max_wait_plot_hides_at_full_resolution(open_page):
    loop = make_loop(make_calls(make_random_waits(200), 0.01))
    page = open_page(make_report(make_process(loop)).to_html(), MOBILE_WIDTH)
    wait_for_charts(page)
    expect(page.locator("#step-times canvas:visible")).to_have_count(2)

    drag_horizontally(page, page.locator("#step-times .u-over").first, 0.4, 0.6)

    expect(page.locator("#step-times canvas:visible")).to_have_count(1)


def test_flame_graph_zoom_toggles(open_page, report):
    page = open_page(report.to_html())
    wait_for_charts(page)
    decode_button = page.locator(".flame button").first
    full_width = page.locator(".flame").bounding_box()["width"]

    for expected_share in (1, 0.3):
        decode_button.click()
        assert decode_button.bounding_box()["width"] == pytest.approx(expected_share * full_width, rel=0.02)


def test_compute_bound_collapses_loader_costs(open_page):
    page = open_page(make_report(make_process(make_loader(STACK_COSTS, compute_s=1))).to_html())

    assert wait_for_charts(page) == ["step-times", "timeline"]
    page.locator("summary").click()
    assert wait_for_charts(page) == ["step-times", "timeline", "flame", "scaling"]


def test_inconclusive_run_has_timeline(open_page):
    report = make_report(make_process(make_loop(make_calls([0.1], 0.1))))

    page = open_page(report.to_html())

    assert wait_for_charts(page) == ["timeline"]
    expect(page.locator("h1")).to_have_text(report.diagnosis.reason)


def test_diagnosis_without_charts_has_no_empty_sections(open_page):
    diagnosis = Diagnosis(
        source="trace",
        name="trace.json",
        verdict=Verdict.DATA_BOUND,
        step_s=0.1,
        wait_s=0.05,
        compute_s=0.04,
        lost_share=0.6,
        transfer=Transfer(ms_per_step=10, exposed_ms_per_step=10),
        gpu=Gpu(busy_share=0.4),
    )

    page = open_page(html.render_diagnosis_page(diagnosis, Charts()))

    assert get_section_ids(page) == ["verdict"]
    expect(page.locator(".step")).to_contain_text("transfer 10.0 ms")
    expect(page.locator(".hero .sentences")).to_contain_text("40%")


def test_notebook_iframe(open_page):
    report = make_report(*generate_processes(user_text=MARKUP))

    page = open_page(f"<!doctype html><meta charset=utf-8>{report._repr_html_()}")

    frame = page.frame_locator("iframe")
    expect(frame.locator(".hero .verdict")).to_have_text(Verdict.DATA_BOUND.value)
    assert wait_for_charts(frame) == ALL_CHARTS


def test_single_log_page(open_page):
    page = open_page(render_logs_page())

    assert wait_for_charts(page) == ["step-times"]
    expect(page.locator("h1")).to_contain_text("69%")
    expect(page.locator("#notes code")).to_contain_text(["dldoctor run"])
    expect(page.locator(".epoch-time")).to_contain_text("14.1 h")


def test_log_overview_links_to_diagnoses(open_page):
    error = "Test error: the log is empty."
    page = open_page(render_logs_page(LogRecord(name=MARKUP, error=error)), MOBILE_WIDTH)

    assert wait_for_charts(page) == ["step-times"]
    expect(page.locator("h1")).to_contain_text("1 of 2")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.get_by_text(error)).to_be_visible()
    assert fits_viewport_width(page)


def test_backends_page(open_page):
    result = make_benchmark_result()

    page = open_page(html.render_backends_page(ranking.rank_backends(result)), MOBILE_WIDTH)

    expect(page.locator("h1")).to_contain_text("pyav")
    expect(page.get_by_role("row", name="decord").locator(".fill.wait")).to_have_count(1)
    expect(page.locator("#videos")).to_contain_text(MARKUP)
    assert page.locator("#reencoding pre").inner_text().strip() == result.recipe.command
    assert fits_viewport_width(page)


def test_compare_page_uses_one_scale(open_page):
    runs = []
    for worker_count in (2, 4):
        report = make_report(make_process(make_loader(STACK_COSTS, workers=worker_count), cores=8), name=MARKUP)
        runs.append((report.diagnosis, report.analysis))
    charts = [build_run_charts(*run) for run in runs]

    page = open_page(html.render_compare_page(compare_runs(*runs), *charts), MOBILE_WIDTH)

    assert wait_for_charts(page) == ["step-times", "step-times"]
    expect(page.locator("h1")).to_contain_text("2.0x")
    expect(page.locator(".hero")).to_contain_text(MARKUP)
    before_width, after_width = [bar.bounding_box()["width"] for bar in page.locator(".step .bar .wait").all()]
    assert before_width / after_width == pytest.approx(40 / 15, rel=0.03)
    assert fits_viewport_width(page)


def test_measured_speedup_is_shown(open_page, report):
    diagnosis = report.diagnosis

    page = open_page(html.render_diagnosis_page(diagnosis, Charts(), {diagnosis.findings[0].id: 3.4}))

    expect(page.locator(".measured-gain strong")).to_have_text("3.4x")
