"""Decode consecutive packets from one keyframe, and verify the output against the packet index."""

from collections.abc import Iterator

from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType, VideoFrame

from dldoctor.video.decoding.packet_index import FrameIndexingError, IndexedPacket, PacketIndex

# Pairs of frame index and frame, as from enumerate().
IndexedFrames = Iterator[tuple[int, VideoFrame]]

_HVCC_VERSION = 1
# Offset of the byte that contains numTemporalLayers in an HEVC configuration record (hvcC).
_HVCC_TEMPORAL_LAYERS_OFFSET = 21


class SegmentDecoder:
    """Decoder for the packets from `keyframe` onward. Raises `FrameIndexingError` if the output is not as indexed."""

    def __init__(self, packet_index: PacketIndex, decoder: VideoCodecContext, keyframe: IndexedPacket) -> None:
        self._packet_index = packet_index
        self._decoder = decoder
        self._keyframe = keyframe
        self._can_skip_frames = _can_skip_non_reference_frames(packet_index.codec, decoder.extradata)
        self._pending_indices: set[int] = set()  # Requested frames that were sent and not yet output.
        self._max_requested_index = -1
        self._last_output_index = keyframe.frame_index - 1
        self._sent_frame_count = 0

    def requires_packet(self, indexed: IndexedPacket) -> bool:
        """Return whether `indexed` must be decoded to identify the requested frames that were already sent."""
        if self._packet_index.is_reordered:
            return indexed.frame_index < self._max_requested_index
        return bool(self._pending_indices)

    def decode_packet(self, indexed: IndexedPacket, is_requested: bool) -> IndexedFrames:
        """Send `indexed` to the decoder, and return the requested frames among its output."""
        if is_requested:
            self._pending_indices.add(indexed.frame_index)
            self._max_requested_index = max(self._max_requested_index, indexed.frame_index)
        can_skip = self._can_skip_frames and self._packet_index.is_reordered and not is_requested
        self._decoder.skip_frame = "NONREF" if can_skip else "DEFAULT"
        if indexed.is_displayed:
            self._sent_frame_count += 1
        indexed.packet.pts = indexed.frame_index  # The decoder copies it to the frame.
        return self._select_requested_frames(self._decoder.decode(indexed.packet))

    def flush_frames(self) -> IndexedFrames:
        """Yield the requested frames that the decoder still buffers, and reset it."""
        yield from self._select_requested_frames(self._decoder.decode(None))
        if self._packet_index.is_reordered:
            is_consistent = self._decoder.has_b_frames
        else:
            output_count = self._last_output_index + 1 - self._keyframe.frame_index
            is_consistent = output_count == self._sent_frame_count
        if self._pending_indices or not is_consistent:
            raise FrameIndexingError("the decoder's output does not match the packet index")
        self._decoder.flush_buffers()

    def _select_requested_frames(self, frames: list[VideoFrame]) -> IndexedFrames:
        keyframe_index = self._keyframe.frame_index
        for frame in frames:
            index = frame.pts if self._packet_index.is_reordered else self._last_output_index + 1
            if index is None:
                raise FrameIndexingError("a decoded frame has no timestamp")
            if self._last_output_index < keyframe_index:
                if index < keyframe_index:
                    continue  # A leading frame of an open GOP, whose references were not decoded.
                # Some files flag a packet as a keyframe although it only starts a gradual intra refresh.
                is_intra_keyframe = index == keyframe_index and frame.key_frame and frame.pict_type == PictureType.I
                if self._keyframe.is_displayed and not is_intra_keyframe:
                    raise FrameIndexingError(f"frame {keyframe_index} is not an intra-coded keyframe")
            is_interlaced_h264 = frame.interlaced_frame and self._packet_index.codec == "h264"
            if index <= self._last_output_index or frame.is_corrupt or is_interlaced_h264:
                raise FrameIndexingError(f"frame {index} is out of order, corrupt or interlaced")
            self._last_output_index = index
            if index in self._pending_indices:
                self._pending_indices.remove(index)
                yield index, frame


def _can_skip_non_reference_frames(codec: str, extradata: bytes | None) -> bool:
    if codec != "hevc":
        return codec in ("h264", "mpeg1video", "mpeg2video", "mpeg4")
    # A higher temporal layer may reference a picture that is marked as non-reference.
    if not extradata or len(extradata) <= _HVCC_TEMPORAL_LAYERS_OFFSET or extradata[0] != _HVCC_VERSION:
        return False
    temporal_layer_count = (extradata[_HVCC_TEMPORAL_LAYERS_OFFSET] >> 3) & 0b111
    return temporal_layer_count == 1
