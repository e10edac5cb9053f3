"""Parse display order from H.264 headers, for containers such as AVI that store no timestamps.

Section numbers and syntax element names are those of ITU-T H.264.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_START_CODE = re.compile(b"\x00\x00\x01")
_NAL_TYPE_MASK = 0x1F
_NAL_REF_IDC_MASK = 0x60
_NAL_SLICE = 1
_NAL_IDR_SLICE = 5
_NAL_SEQUENCE_PARAMETER_SET = 7
_PROFILES_WITHOUT_CHROMA_FORMAT = (66, 77, 88)
_CHROMA_FORMAT_444 = 3
_MAX_HEADER_BYTES = 48


class _SequenceParameters(NamedTuple):
    """Widths in bits of two fields of the slice header."""

    frame_number_bits: int
    order_count_bits: int


class _BitReader:
    """Big-endian bit reader for a NAL unit payload. Reading past the end raises ValueError."""

    def __init__(self, payload: bytes) -> None:
        data = payload.replace(b"\x00\x00\x03", b"\x00\x00")  # Remove emulation prevention bytes.
        self._value = int.from_bytes(data, "big")
        self._remaining_bits = 8 * len(data)

    def read_bits(self, bit_count: int) -> int:
        self._remaining_bits -= bit_count
        value = self._value >> self._remaining_bits
        self._value -= value << self._remaining_bits
        return value

    def read_exp_golomb(self) -> int:
        leading_zeros = self._remaining_bits - self._value.bit_length()
        return self.read_bits(2 * leading_zeros + 1) - 1


class PictureOrderParser:
    """Parser of picture order counts (8.2.1.1), which increase in display order between IDR frames."""

    def __init__(self, extradata: bytes) -> None:
        self._parameters: _SequenceParameters | None = None
        self._reference_order_count = 0
        self.parse_order_count(memoryview(extradata))

    @property
    def is_supported(self) -> bool:
        """Whether a supported sequence parameter set has been parsed."""
        return self._parameters is not None

    def parse_order_count(self, packet: memoryview) -> int | None:
        """Return the picture order count of `packet`, or None if it is unknown. Pass packets in decoding order."""
        try:
            for nal_header, reader in _iter_nal_units(packet):
                nal_type = nal_header & _NAL_TYPE_MASK
                if nal_type == _NAL_SEQUENCE_PARAMETER_SET:
                    self._parameters = _parse_sequence_parameters(reader)
                elif nal_type in (_NAL_SLICE, _NAL_IDR_SLICE):
                    if self._parameters is None:
                        return None
                    return self._parse_slice_header(nal_header, reader, self._parameters)
        except ValueError:
            self._parameters = None
        return None

    def _parse_slice_header(self, nal_header: int, reader: _BitReader, parameters: _SequenceParameters) -> int:
        """Return the picture order count from a slice header (7.3.3)."""
        reader.read_exp_golomb()  # first_mb_in_slice
        reader.read_exp_golomb()  # slice_type
        reader.read_exp_golomb()  # pic_parameter_set_id
        reader.read_bits(parameters.frame_number_bits)  # frame_num
        if nal_header & _NAL_TYPE_MASK == _NAL_IDR_SLICE:
            reader.read_exp_golomb()  # idr_pic_id
            self._reference_order_count = 0
        # Only the low bits are stored. Choose the count with those bits that is nearest to the last reference's.
        modulus = 1 << parameters.order_count_bits
        delta = (reader.read_bits(parameters.order_count_bits) - self._reference_order_count) % modulus
        if delta > modulus // 2:
            delta -= modulus
        order_count = self._reference_order_count + delta
        if nal_header & _NAL_REF_IDC_MASK:
            self._reference_order_count = order_count
        return order_count


def _iter_nal_units(packet: memoryview) -> Iterator[tuple[int, _BitReader]]:
    """Yield the header byte of each NAL unit in `packet`, and a reader for the start of its payload."""
    for match in _START_CODE.finditer(packet):
        if data := bytes(packet[match.end() : match.end() + _MAX_HEADER_BYTES]):
            yield data[0], _BitReader(data[1:])


def _parse_sequence_parameters(reader: _BitReader) -> _SequenceParameters | None:
    """Parse a sequence parameter set (7.3.2.1.1). Return None unless it has id 0 and a standard progressive layout."""
    profile = reader.read_bits(8)
    reader.read_bits(16)  # Constraint flags and level_idc.
    if reader.read_exp_golomb():  # seq_parameter_set_id
        return None
    if profile not in _PROFILES_WITHOUT_CHROMA_FORMAT:
        chroma_format = reader.read_exp_golomb()
        if chroma_format == _CHROMA_FORMAT_444 and reader.read_bits(1):  # separate_colour_plane_flag
            return None
        reader.read_exp_golomb()  # bit_depth_luma_minus8
        reader.read_exp_golomb()  # bit_depth_chroma_minus8
        reader.read_bits(1)  # qpprime_y_zero_transform_bypass_flag
        if reader.read_bits(1):  # seq_scaling_matrix_present_flag
            return None
    frame_number_bits = reader.read_exp_golomb() + 4
    if reader.read_exp_golomb():  # pic_order_cnt_type. Types other than 0 are used for streams without reordering.
        return None
    order_count_bits = reader.read_exp_golomb() + 4
    reader.read_exp_golomb()  # max_num_ref_frames
    reader.read_bits(1)  # gaps_in_frame_num_value_allowed_flag
    reader.read_exp_golomb()  # pic_width_in_mbs_minus1
    reader.read_exp_golomb()  # pic_height_in_map_units_minus1
    if not reader.read_bits(1):  # frame_mbs_only_flag
        return None
    return _SequenceParameters(frame_number_bits, order_count_bits)
