"""Decode only the packets that the requested frames depend on, with the same result as a sequential decode."""

import sys
from collections.abc import Iterator
from itertools import chain

import av
from av.video.codeccontext import VideoCodecContext
from av.video.frame import VideoFrame

from dldoctor.video.decoding.container import open_video
from dldoctor.video.decoding.packet_index import MAX_REORDER_FRAMES, FrameIndexingError, IndexedPacket, PacketIndex
from dldoctor.video.decoding.seek_points import SeekPoint
from dldoctor.video.decoding.segment_decoder import IndexedFrames, SegmentDecoder
from dldoctor.video.errors import VideoError, create_index_error

# Packets are buffered until a frame of their GOP is requested. A GOP above these limits is decoded unconditionally.
_MAX_BUFFERED_PACKETS = 2048
_MAX_BUFFERED_BYTES = 32 << 20
_CODECS_WITH_SELF_CONTAINED_KEYFRAMES = ("av1", "vp8", "vp9")


def decode_frames(path: str, indices: list[int]) -> IndexedFrames:
    """Yield the frames at `indices`, which must be sorted and unique.

    After a fallback to sequential decoding, an index may be yielded again. The later frame is the correct one.
    """
    sequential_indices = indices
    with open_video(path, headers_only=True) as (container, stream):
        try:
            reader = _RandomAccessReader(PacketIndex(path, container, stream), stream.codec_context)
            yield from reader.decode_frames(path, [index for index in indices if index >= reader.first_seekable_index])
            sequential_indices = [index for index in indices if index < reader.first_seekable_index]
        except FrameIndexingError, av.FFmpegError:
            pass
    if not sequential_indices:
        return
    requested_indices = set(sequential_indices)
    index = -1
    for index, frame in enumerate(decode_sequentially(path)):
        if index in requested_indices:
            yield index, frame
        if index == sequential_indices[-1]:
            return
    raise create_index_error(path, sequential_indices[-1], frame_count=index + 1)


def count_frames(path: str) -> int:
    """Return the number of frames in `path`, from the packet index if possible and otherwise by decoding."""
    with open_video(path, headers_only=True) as (container, stream):
        try:
            return _RandomAccessReader(PacketIndex(path, container, stream), stream.codec_context).count_frames()
        except FrameIndexingError, av.FFmpegError:
            pass
    return sum(1 for _ in decode_sequentially(path))


def decode_sequentially(path: str) -> Iterator[VideoFrame]:
    """Yield every frame of `path`. This sequence defines the frame indices."""
    frame_count = 0
    with open_video(path) as (container, stream):
        for packet in container.demux(stream):
            if not packet.size and packet.pts is not None:
                continue  # The decoder would treat an empty mid-stream packet as the end of the stream.
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                if frame_count:
                    raise VideoError(f"{path} is corrupt after frame {frame_count - 1}; replace it") from None
                continue  # A recording may start between keyframes.
            frame_count += len(frames)
            yield from frames


class _RandomAccessReader:
    """Single-use reader that selects packets through a `PacketIndex`. Any method may raise `FrameIndexingError`."""

    def __init__(self, packet_index: PacketIndex, decoder: VideoCodecContext) -> None:
        self._packet_index = packet_index
        self._decoder = decoder
        # A file that was cut between keyframes, or at an open GOP, starts with packets that do not decode.
        # The packet index counts their frames, and a sequential decode does not.
        self._dropped_frame_count = 0
        # Frames before this index precede the first keyframe, and must be decoded sequentially.
        self.first_seekable_index = 0
        self._is_decoder_primed = (
            packet_index.is_intra_only or packet_index.codec in _CODECS_WITH_SELF_CONTAINED_KEYFRAMES
        )
        packets = packet_index.iter_packets()
        first_packet = next(packets, None)
        if first_packet is None:
            raise FrameIndexingError("the stream has no packets")
        self._first_packet = first_packet
        initial_packets = [first_packet]
        if first_packet.frame_index or not first_packet.packet.is_keyframe:
            initial_packets = self._probe_dropped_frames(packets)
        self._packets_from_start = chain(initial_packets, packets)

    def count_frames(self) -> int:
        if self._packet_index.may_be_interlaced:
            frames = self._decoder.decode(self._first_packet.packet) + self._decoder.decode(None)
            if any(frame.interlaced_frame for frame in frames):
                raise FrameIndexingError("the stream is interlaced H.264")
        [last_range] = self._packet_index.get_read_ranges([sys.maxsize])
        end_index = max(map(_get_end_index, self._iter_packets(last_range.seek_point)))
        return end_index - self._dropped_frame_count

    def decode_frames(self, path: str, indices: list[int]) -> IndexedFrames:
        """Yield the frames at sorted `indices`. `path` is used in error messages."""
        if not indices:
            return
        shifted_indices = [index + self._dropped_frame_count for index in indices]
        for read_range in self._packet_index.get_read_ranges(shifted_indices):
            packets = self._iter_packets(read_range.seek_point)
            for index, frame in self._decode_range(path, packets, set(read_range.indices)):
                yield index - self._dropped_frame_count, frame

    def _iter_packets(self, seek_point: SeekPoint | None) -> Iterator[IndexedPacket]:
        if seek_point:
            return self._packet_index.iter_packets(seek_point)
        return self._packets_from_start

    def _decode_range(self, path: str, packets: Iterator[IndexedPacket], unsent_indices: set[int]) -> IndexedFrames:
        """Yield the frames at `unsent_indices`, decoding `packets` only from the last keyframe before each one."""
        segment: SegmentDecoder | None = None
        buffer: list[IndexedPacket] = []
        buffered_bytes = 0
        end_index = 0
        min_unsent_index = min(unsent_indices)
        for indexed in packets:
            end_index = max(end_index, _get_end_index(indexed))
            if indexed.packet.is_keyframe and indexed.frame_index <= min_unsent_index:
                # No remaining frame depends on an earlier packet.
                if segment:
                    yield from segment.flush_frames()
                segment = None
                buffer = []
                buffered_bytes = 0
            is_requested = indexed.is_displayed and indexed.frame_index in unsent_indices
            is_required = segment is not None and segment.requires_packet(indexed)
            if not unsent_indices and not is_required:
                break
            buffer.append(indexed)
            buffered_bytes += indexed.packet.size
            is_buffer_full = len(buffer) > _MAX_BUFFERED_PACKETS or buffered_bytes > _MAX_BUFFERED_BYTES
            if is_requested or is_required or is_buffer_full:
                if segment is None:
                    segment = self._start_segment(buffer[0])
                for buffered in buffer:
                    yield from segment.decode_packet(buffered, is_requested and buffered is indexed)
                buffer = []
                buffered_bytes = 0
            if is_requested:
                unsent_indices.remove(indexed.frame_index)
                if indexed.frame_index == min_unsent_index:
                    min_unsent_index = min(unsent_indices, default=sys.maxsize)
        if unsent_indices:
            missing_index = max(unsent_indices) - self._dropped_frame_count
            raise create_index_error(path, missing_index, frame_count=end_index - self._dropped_frame_count)
        if segment:
            yield from segment.flush_frames()

    def _start_segment(self, keyframe: IndexedPacket) -> SegmentDecoder:
        if not self._is_decoder_primed and keyframe is not self._first_packet:
            self._prime_decoder()
        self._is_decoder_primed = True
        return SegmentDecoder(self._packet_index, self._decoder, keyframe)

    def _prime_decoder(self) -> None:
        """Send the first packet of the file, before decoding from a later keyframe.

        That packet may contain the only parameter sets. It also identifies the encoder, whose bugs the decoder
        emulates. The H.264 decoder reads the encoder version only from a decoded frame, and needs it for 4:4:4.
        """
        profile = self._decoder.profile
        may_be_444 = not profile or "4:4:4" in profile
        headers_only = self._packet_index.codec in ("h264", "hevc") and not may_be_444
        self._decoder.skip_frame = "ALL" if headers_only else "DEFAULT"
        self._decoder.decode(self._first_packet.packet)
        self._decoder.flush_buffers()

    def _probe_dropped_frames(self, packets: Iterator[IndexedPacket]) -> list[IndexedPacket]:
        """Decode until just after the first keyframe to count the dropped frames. Return all packets read so far."""
        initial_packets = [self._first_packet]
        keyframe = self._first_packet if self._first_packet.packet.is_keyframe else None
        for indexed in packets:
            initial_packets.append(indexed)
            if keyframe is None and indexed.packet.is_keyframe:
                keyframe = indexed
            if keyframe and indexed.frame_index > keyframe.frame_index + MAX_REORDER_FRAMES:
                break
            if len(initial_packets) > _MAX_BUFFERED_PACKETS:
                raise FrameIndexingError(f"the first {_MAX_BUFFERED_PACKETS} packets have no usable keyframe")
        decoded_count = sum(len(self._decoder.decode(indexed.packet)) for indexed in initial_packets)
        decoded_count += len(self._decoder.decode(None))
        self._decoder.flush_buffers()
        if not keyframe or not decoded_count:
            raise FrameIndexingError("the stream has no decodable keyframe")
        displayed_count = sum(indexed.is_displayed for indexed in initial_packets)
        self._dropped_frame_count = displayed_count - decoded_count
        if self._dropped_frame_count > keyframe.frame_index:
            raise FrameIndexingError("frames after the first keyframe were dropped")
        self.first_seekable_index = keyframe.frame_index - self._dropped_frame_count
        self._is_decoder_primed = True
        return initial_packets


def _get_end_index(indexed: IndexedPacket) -> int:
    """Return the index of the next frame after `indexed` in display order."""
    return indexed.frame_index + 1 if indexed.is_displayed else indexed.frame_index
