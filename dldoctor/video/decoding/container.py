"""Open and validate video files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from dldoctor.video.errors import VideoError

_HEADER_BYTES = 1024
_MP4_REQUIRED_BOXES = (b"moov", b"mdat", b"moof")
_MP4_FIRST_BOXES = (b"ftyp", b"free", b"skip", b"wide", *_MP4_REQUIRED_BOXES)
_MATROSKA_HEADER_ID = b"\x1a\x45\xdf\xa3"
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_TS_SYNC_BYTE = 0x47
# Packet size in bytes -> offset of the sync byte, for MPEG-TS and M2TS.
_TS_SYNC_OFFSETS = {188: 0, 192: 4}
# FFmpeg decodes at least one frame to probe a stream, which is unnecessary if the container has a header.
_HEADERS_ONLY_OPTIONS = {"skip_frame": "all", "analyzeduration": "100000"}
_AV_MAJOR_VERSION = int(av.__version__.split(".")[0])
# Before version 19, PyAV rejects files whose metadata is not UTF-8, such as those of HMDB51.
METADATA_OPTIONS: dict[str, Any] = {"metadata_errors": "replace"} if _AV_MAJOR_VERSION < 19 else {}


@contextmanager
def open_video(path: str, headers_only: bool = False) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Open `path` and yield its container and the video stream that FFmpeg ranks best.

    The decoder is single-threaded, so that the process can fork safely. With `headers_only`, the stream is probed
    without decoding where the container allows it. Raises `VideoError` for an invalid file.
    """
    has_stream_header = _validate_file(path)
    options = _HEADERS_ONLY_OPTIONS if headers_only and has_stream_header else {}
    try:
        container = _open_container(path, options)
        if headers_only and len(container.streams.video) > 1:  # Ranking the streams requires a full probe.
            container.close()
            container = _open_container(path, {})
        with container:
            yield container, _select_stream(path, container)
    except av.FFmpegError as error:
        raise VideoError(f"{path} is corrupt or is not a video ({error.strerror}); replace it") from error


def _validate_file(path: str) -> bool:
    """Raise `VideoError` if `path` is missing, empty or truncated. Return whether a header lists its streams."""
    try:
        with open(path, "rb") as file:
            file_size = os.fstat(file.fileno()).st_size
            header = file.read(_HEADER_BYTES)
            has_stream_header = True
            if header[4:8] in _MP4_FIRST_BOXES:
                expected_size = _find_mp4_end(file, file_size)
            elif header[:4] == b"RIFF":
                expected_size = _find_avi_end(file, file_size)
            elif header[:4] == _MATROSKA_HEADER_ID:
                expected_size = _find_matroska_end(header)
            else:
                expected_size = _find_transport_stream_end(header, file_size)
                has_stream_header = False
    except OSError as error:
        raise VideoError(f"{path} cannot be read ({error.strerror}); check the path") from None
    if not file_size:
        raise VideoError(f"{path} is empty; copy or download it again")
    _check_file_size(path, file_size, expected_size)
    return has_stream_header


def _check_file_size(path: str, file_size: int, expected_size: int) -> None:
    if file_size < expected_size:
        raise VideoError(
            f"{path} is truncated: it has {file_size:,} bytes of at least {expected_size:,}; copy or download it again"
        )


def _open_container(path: str, options: dict[str, str]) -> InputContainer:
    # An absolute path prevents FFmpeg from parsing a name such as "12:30.mp4" as a protocol.
    container: InputContainer = av.open(os.path.abspath(path), options=options, **METADATA_OPTIONS)
    return container


def _select_stream(path: str, container: InputContainer) -> VideoStream:
    """Return the best video stream of `container`, and disable demuxing of the other streams."""
    stream = container.streams.best("video")
    if not isinstance(stream, VideoStream) or stream.disposition & Disposition.attached_pic:
        contents = "only audio" if container.streams.audio else "nothing to decode"
        raise VideoError(f"{path} has no video stream: it contains {contents}; exclude it")
    if stream.codec_context is None:
        raise VideoError(f"{path} uses a codec that PyAV cannot decode; re-encode it as H.264")
    # An interrupted recording has no sizes in its header, but its index may still point past the end of the file.
    entries = stream.index_entries
    if len(entries):
        _check_file_size(path, os.path.getsize(path), entries[-1].pos + entries[-1].size)
    for other_stream in container.streams:
        if other_stream.index != stream.index and hasattr(av.stream, "Discard"):
            other_stream.discard = av.stream.Discard.all
    stream.codec_context.thread_count = 1
    return stream


def _find_mp4_end(file: BinaryIO, file_size: int) -> int:
    """Return the byte offset at which the last top-level box ends."""
    offset = 0
    while offset + 8 <= file_size:
        file.seek(offset)
        box_header = file.read(16)
        box_size = int.from_bytes(box_header[:4], "big")
        if box_size == 1:  # A 64-bit size follows the box type.
            box_size = int.from_bytes(box_header[8:], "big")
        # Cameras append trailers that are not boxes.
        is_trailer = offset + box_size > file_size and box_header[4:8] not in _MP4_REQUIRED_BOXES
        if box_size < 8 or is_trailer:
            break
        offset += box_size
    return offset


def _find_avi_end(file: BinaryIO, file_size: int) -> int:
    """Return the byte offset at which the last list chunk ends. Muxers often write an incorrect RIFF size."""
    offset = 12
    end_offset = 0
    while offset + 12 <= file_size:
        file.seek(offset)
        chunk_header = file.read(12)
        chunk_size = int.from_bytes(chunk_header[4:8], "little")
        if chunk_size in (0, 0xFFFFFFFF):  # A muxer that writes to a pipe cannot fill in the size.
            break
        if chunk_header[:4] == b"LIST" or chunk_header[8:] == b"AVIX":
            end_offset = offset + 8 + chunk_size
        offset += 8 + chunk_size + chunk_size % 2
    return end_offset


def _find_matroska_end(header: bytes) -> int:
    """Return the byte offset at which the segment ends, or 0 if `header` does not give its size."""
    id_offset = header.find(_MATROSKA_SEGMENT_ID)
    size_offset = id_offset + len(_MATROSKA_SEGMENT_ID)
    if id_offset < 0 or size_offset >= len(header) or not header[size_offset]:
        return 0
    # The size is a variable-length integer. A value with all bits set means "unknown".
    size_length = 9 - header[size_offset].bit_length()
    value_mask = (1 << (7 * size_length)) - 1
    data_offset = size_offset + size_length
    segment_size = int.from_bytes(header[size_offset:data_offset], "big") & value_mask
    if segment_size == value_mask:
        return 0
    return data_offset + segment_size


def _find_transport_stream_end(header: bytes, file_size: int) -> int:
    """Return `file_size` rounded up to whole packets, or 0 if `header` is not that of a transport stream."""
    for packet_size, sync_offset in _TS_SYNC_OFFSETS.items():
        if len(header) > 4 * packet_size and set(header[sync_offset::packet_size]) == {_TS_SYNC_BYTE}:
            missing_bytes = -file_size % packet_size
            return file_size + missing_bytes
    return 0
