"""Test the terminal report with wide characters, long host names, legacy encodings and closed pipes."""

import io
import sys

import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from dldoctor.formatting import format_bytes, format_count, format_duration
from dldoctor.render.screen import create_table
from dldoctor.reporting import Report
from dldoctor.results import Diagnosis, Finding, FindingId, RankSummary, Verdict

DIAGNOSIS = Diagnosis(
    source="run",
    name="run",
    verdict=Verdict.DATA_BOUND,
    step_s=0.1,
    wait_s=0.07,
    compute_s=0.03,
    data_wait_share=0.7,
    lost_share=0.7,
    max_speedup=0.1 / 0.03,
)


class ClosedPipe(io.StringIO):
    def write(self, text):
        raise BrokenPipeError


def test_wide_characters_wrap_at_80_columns():
    wide_text = "動画 クリップ 読み込み " * 12
    finding = Finding(id=FindingId.SLOW_LINE, evidence=wide_text, fix=wide_text, speedup=2)

    output = str(Report(replace(DIAGNOSIS, findings=[finding], notes=[wide_text])))

    assert max(map(cell_len, output.splitlines())) == 80
    assert output.count("読み込み") == 36
    assert "\0" not in output


def test_table_aligns_wide_characters():
    lines = create_table(("Name", "Wait"), [("動画動画", "1%"), ("clip", "10%")], "<>")

    assert [line.plain for line in lines] == ["Name      Wait", "動画動画    1%", "clip       10%"]


@pytest.mark.parametrize(
    ("host", "expected_text"),
    [
        ("resnet50-pretrain-7f9c6d5b8-worker-17", "-worker-17 "),
        ("ip-10-0-123-145.us-west-2.compute.internal", " ip-10-0-123-145 "),
        ("10.0.123.145", " 10.0.123.145 "),
    ],
)
def test_host_truncation_keeps_unique_part(host, expected_text):
    rank = RankSummary(rank=1023, host=host, steps=9, wait_s=0.07, peer_wait_s=0, slowest_share=1)

    row = str(Report(replace(DIAGNOSIS, ranks=[rank]))).splitlines()[-1]

    assert expected_text in row
    assert row.endswith("100%")


@pytest.mark.parametrize(
    ("encoding", "bar_character", "expected_text"),
    [("ascii", "#", "caf?"), ("cp1252", "#", "café"), ("utf-8", "█", "café")],
)
def test_output_respects_stdout_encoding(monkeypatch, encoding, bar_character, expected_text):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding, write_through=True))
    report = Report(replace(DIAGNOSIS, notes=["café 動画\x1b[2J"]))

    print(report)
    report.show()

    output = sys.stdout.buffer.getvalue().decode(encoding)
    assert output.count(bar_character * 20) == 2
    assert output.count(expected_text) == 2
    assert output.count(r"\x1b[2J") == 2


def test_closed_pipe_raises_broken_pipe_error():
    with pytest.raises(BrokenPipeError):  # Rich's default handler raises SystemExit.
        Report(DIAGNOSIS).show(ClosedPipe())


def test_rounding_selects_next_unit():
    assert format_duration(0.9994) == "999 ms"
    assert format_duration(0.9996) == "1.00 s"
    assert format_bytes(999_400) == "999 kB"
    assert format_bytes(999_600) == "1.00 MB"


def test_count_rounded_to_one_is_singular():
    assert format_count(1.02, "core") == "1 core"
