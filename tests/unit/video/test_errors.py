import pytest

from dldoctor.video.errors import summarize_error


@pytest.mark.parametrize("prefix", ["", "[19:08:07] /src/video_reader.cc:151: ", "convert, /src/Cpu.cpp:70, "])
def test_summarize_error_strips_source_location(prefix):
    assert summarize_error(RuntimeError(f"{prefix}cannot find video stream")) == "cannot find video stream"
