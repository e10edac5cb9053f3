"""Map packets to frame indices without decoding them."""

import heapq
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from dldoctor.video.decoding.h264 import PictureOrderParser
from dldoctor.video.decoding.seek_points import (
    MAX_LEADING_FRAMES,
    SEEK_POINT_INTERVAL,
    ReadRange,
    SeekPoint,
    get_cached_seek_points,
    plan_read_ranges,
)

# H.264 and HEVC decoders buffer at most this many frames for reordering.
MAX_REORDER_FRAMES = 16
# An MPEG-4 packet up to this size may be a placeholder: it decodes to no frame, or to one packed into its neighbor.
_MAX_MPEG4_PLACEHOLDER_BYTES = 19
# Where concatenated clips overlap, FFmpeg clamps the timestamps to at least this packet rate, which loses the
# display order of B-frames.
_MIN_CLAMPED_RATE_HZ = 10_000
_INDEXABLE_CODECS = {"av1", "h264", "hevc", "mpeg1video", "mpeg2video", "mpeg4", "msmpeg4v3", "vp8", "vp9"}
_FORMATS_WITHOUT_PTS = {"asf", "avi", "h264", "hevc", "mpeg"}
_FIELD_ORDER_UNKNOWN = 0
_FIELD_ORDER_PROGRESSIVE = 1
_VP8_SHOW_FRAME = 0x10
_VP9_PROFILE_3 = 0x30
_VP9_SHOW_EXISTING_FRAME = 0x08
_VP9_SHOW_FRAME = 0x02
_VP9_SUPERFRAME_MASK = 0xE0
_VP9_SUPERFRAME_MARKER = 0xC0


class FrameIndexingError(Exception):
    """Frame indices cannot be derived from the packets. The caller falls back to a sequential decode."""


@dataclass(slots=True)
class IndexedPacket:
    packet: av.Packet[VideoStream]
    is_displayed: bool
    # Negative until assigned. A packet that is not displayed has the index of the next displayed frame.
    frame_index: int = -1


class PacketIndex:
    """Demuxer that labels each packet of `stream` with its frame index. Any method may raise `FrameIndexingError`."""

    def __init__(self, path: str, container: InputContainer, stream: VideoStream) -> None:
        self._path = path
        self._container = container
        self._stream = stream
        context = stream.codec_context
        self.codec = context.codec.canonical_name
        self.is_intra_only = context.codec.intra_only
        if self.codec not in _INDEXABLE_CODECS and not self.is_intra_only:
            raise FrameIndexingError(f"codec {self.codec} is not indexable")

        # Interlaced H.264 may store each field in its own packet. PyAV 17 reports interlacing only after decoding.
        field_order = getattr(context, "field_order", _FIELD_ORDER_UNKNOWN)
        self.may_be_interlaced = self.codec == "h264" and field_order != _FIELD_ORDER_PROGRESSIVE
        if self.may_be_interlaced and field_order != _FIELD_ORDER_UNKNOWN:
            raise FrameIndexingError("the stream is interlaced H.264")

        self._has_pts = self.codec not in ("h264", "hevc") or container.format.name not in _FORMATS_WITHOUT_PTS
        self._order_parser: PictureOrderParser | None = None
        if self.codec == "h264" and not self._has_pts:
            self._order_parser = _create_order_parser(context.extradata or b"")

        max_clamped_delta = 0
        if context.has_b_frames:
            max_clamped_delta = int(1 / (stream.time_base or 1) / _MIN_CLAMPED_RATE_HZ)
        self._clamped_dts_deltas = range(1, max_clamped_delta + 1)
        self._seek_points: dict[int, SeekPoint] = {}
        # Until one timestamp is out of order, timestamps may be packet counters that conceal B-frames.
        self.is_reordered = False

    def get_read_ranges(self, indices: list[int]) -> list[ReadRange]:
        """Group sorted frame `indices` by the seek point from which to read them."""
        if indices[-1] <= SEEK_POINT_INTERVAL + MAX_LEADING_FRAMES:
            return [ReadRange(None, indices)]
        return plan_read_ranges(self._load_seek_points(), indices)

    def iter_packets(self, seek_point: SeekPoint | None = None) -> Iterator[IndexedPacket]:
        """Yield the packets in decoding order, from `seek_point` or from the start of the file."""
        next_frame_index = seek_point.preceding_frames if seek_point else 0
        output_queue: deque[IndexedPacket] = deque()
        # Heap of (display key, packet number, packet) for the packets that have no frame index yet.
        reorder_heap: list[tuple[int, int, IndexedPacket]] = []
        max_key: int | None = None
        last_assigned_key: int | None = None

        def assign_frame_indices(max_heap_size: int) -> None:
            nonlocal next_frame_index, last_assigned_key
            while len(reorder_heap) > max_heap_size:
                key, _, indexed = heapq.heappop(reorder_heap)
                indexed.frame_index = next_frame_index
                if not indexed.is_displayed:
                    continue
                if last_assigned_key is not None and key < last_assigned_key:
                    raise FrameIndexingError(f"a frame is reordered by more than {MAX_REORDER_FRAMES} packets")
                if key == last_assigned_key and self.is_reordered:
                    raise FrameIndexingError("two frames of a reordered stream have the same timestamp")
                last_assigned_key = key
                next_frame_index += 1

        for packet_number, packet in enumerate(self._demux_packets(seek_point)):
            if self._order_parser:
                key = self._order_parser.parse_order_count(memoryview(packet))
            elif self._has_pts:
                key = packet.pts
            else:
                key = packet_number
            if key is None:
                raise FrameIndexingError("a packet has no timestamp or picture order count")
            if packet.is_keyframe:
                assign_frame_indices(max_heap_size=0)
                max_key = None
                last_assigned_key = None
                self._add_seek_point(next_frame_index, packet)
            indexed = IndexedPacket(packet, self._is_displayed(packet))
            if max_key is None or key >= max_key:
                max_key = key
            elif indexed.is_displayed or packet.is_discard:  # The timestamp of a hidden VP8 frame is arbitrary.
                self.is_reordered = True
            output_queue.append(indexed)
            heapq.heappush(reorder_heap, (key, packet_number, indexed))
            assign_frame_indices(MAX_REORDER_FRAMES)
            while output_queue and output_queue[0].frame_index >= 0:
                yield output_queue.popleft()
        assign_frame_indices(max_heap_size=0)
        yield from output_queue

    def _demux_packets(self, seek_point: SeekPoint | None) -> Iterator[av.Packet[VideoStream]]:
        """Yield the non-empty packets, starting exactly at `seek_point`. FFmpeg may seek to an earlier packet."""
        if seek_point:
            self._container.seek(seek_point.timestamp, stream=self._stream)
        target = seek_point  # None once it has been reached.
        previous_dts: int | None = None
        for packet in self._container.demux(self._stream):
            dts = packet.dts
            if dts and previous_dts and dts - previous_dts in self._clamped_dts_deltas and dts == packet.pts:
                raise FrameIndexingError("the timestamps were clamped")
            previous_dts = dts
            if packet.is_corrupt or (packet.is_keyframe and packet.has_sidedata("new_extradata")):
                raise FrameIndexingError("a packet is corrupt or changes the codec parameters")
            if target:
                if packet.is_keyframe and packet.pos == target.byte_offset and packet.size == target.packet_size:
                    target = None
                elif (packet.pos or 0) > target.byte_offset:
                    break
            if not target and packet.size:
                yield packet
        if target:
            raise FrameIndexingError(f"the seek missed byte offset {target.byte_offset}")

    def _is_displayed(self, packet: av.Packet[VideoStream]) -> bool:
        """Return whether decoding `packet` outputs a frame."""
        if packet.is_discard:
            return False
        if self.codec == "mpeg4" and packet.size <= _MAX_MPEG4_PLACEHOLDER_BYTES:
            raise FrameIndexingError("an MPEG-4 packet may be a placeholder")
        if self.codec == "vp8":
            return bool(memoryview(packet)[0] & _VP8_SHOW_FRAME)
        if self.codec == "vp9":
            return _is_vp9_packet_displayed(memoryview(packet))
        return True

    def _load_seek_points(self) -> list[SeekPoint]:
        """Return the sorted seek points from earlier reads of this file, or from the index of an MP4."""
        if self._container.format.name == "mpeg":  # Byte offsets in a program stream differ after a seek.
            return []
        cached_points = get_cached_seek_points(self._path)
        if not cached_points and "mp4" in self._container.format.name:
            mp4_points = self._read_mp4_seek_points()
            if mp4_points is None:
                return []
            cached_points.update({point.preceding_frames // SEEK_POINT_INTERVAL: point for point in mp4_points})
        self._seek_points = cached_points
        return sorted(cached_points.copy().values())

    def _add_seek_point(self, preceding_frames: int, keyframe: av.Packet[VideoStream]) -> None:
        timestamp = keyframe.pts if keyframe.dts is None else keyframe.dts
        if preceding_frames >= SEEK_POINT_INTERVAL and timestamp is not None and keyframe.pos is not None:
            seek_point = SeekPoint(preceding_frames, timestamp, keyframe.pos, keyframe.size)
            self._seek_points.setdefault(preceding_frames // SEEK_POINT_INTERVAL, seek_point)

    def _read_mp4_seek_points(self) -> list[SeekPoint] | None:
        """Return seek points up to the first entry at which the MP4 index no longer determines the frame count.

        Return None if an edit list repeats packets, which makes a seek ambiguous.
        """
        is_count_exact = self.codec not in ("vp8", "vp9")  # Only their payload shows whether a frame is displayed.
        max_placeholder_bytes = _MAX_MPEG4_PLACEHOLDER_BYTES if self.codec == "mpeg4" else 0
        seek_points = []
        frame_count = 0
        keyframe_offset = -1
        previous_timestamp = 0
        for entry in self._stream.index_entries:
            timestamp = entry.timestamp
            is_discarded = entry.is_discard
            if entry.size <= max_placeholder_bytes:
                is_count_exact = False
            if frame_count and (is_discarded or timestamp - previous_timestamp in self._clamped_dts_deltas):
                is_count_exact = False
            if entry.is_keyframe:
                if entry.pos <= keyframe_offset:
                    return None
                keyframe_offset = entry.pos
                if is_count_exact and frame_count >= SEEK_POINT_INTERVAL:
                    seek_points.append(SeekPoint(frame_count, timestamp, keyframe_offset, entry.size))
            if not is_discarded:
                frame_count += 1
            previous_timestamp = timestamp
        return seek_points


def _create_order_parser(extradata: bytes) -> PictureOrderParser | None:
    """Return a parser if `extradata` is in Annex B format and has a supported sequence parameter set."""
    if not extradata.startswith(b"\0\0"):
        return None
    parser = PictureOrderParser(extradata)
    return parser if parser.is_supported else None


def _is_vp9_packet_displayed(data: memoryview) -> bool:
    if data[-1] & _VP9_SUPERFRAME_MASK == _VP9_SUPERFRAME_MARKER:
        return True
    flags = data[0]
    if flags & _VP9_PROFILE_3 == _VP9_PROFILE_3:  # Profile 3 has a reserved bit before the flags.
        flags <<= 1
    return bool(flags & (_VP9_SHOW_EXISTING_FRAME | _VP9_SHOW_FRAME))
