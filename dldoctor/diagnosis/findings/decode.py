"""Detect `wasted-decode`, `oversized-source` and `slow-decode`: too many frames, too many pixels, a slow decoder."""

import re

from dldoctor.analysis.breakdown import StackCost, get_main_operand
from dldoctor.analysis.workload import infer_image_shape
from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.augment import is_downscale
from dldoctor.diagnosis.findings.context import Detection, FindingContext, RunContext
from dldoctor.diagnosis.findings.costs import (
    MIN_COST_SHARE,
    MIN_WASTE_RATIO,
    detect_slow_stage,
    format_location_suffix,
    get_top_cost,
    join_stack_names,
)
from dldoctor.diagnosis.patterns import FRAME_CONVERSION_PATTERN
from dldoctor.records.stack import Stage
from dldoctor.results import GainKind

# Training usually crops 224 pixels from a short side of 256.
_CROP_MARGIN = 256 / 224
_TARGET_KEYFRAME_INTERVAL = 16
_TYPICAL_FRAME_STRIDE = 2
# Decode time grows with this power of the pixel count, because smaller files hold more bits per pixel.
_DECODE_COST_EXPONENT = 0.8
_RESIZE_PATTERN = re.compile(r"resiz|interpolat|thumbnail|rescale|reformat|MaxSize", re.IGNORECASE)
_VIDEO_LIBRARIES = ("PyAV", "decord", "torchcodec")


def detect_wasted_decode(context: FindingContext) -> Detection | None:
    """Detect a reader that decodes many more frames than the sample keeps."""
    workload = context.workload
    costs = context.get_costs(Stage.DECODE)
    if workload is None or context.compute_share(costs) < MIN_COST_SHARE:
        return None
    kept_frames = workload.delivered.frames if workload.delivered else workload.frames_returned
    decoded_frames = workload.frames_decoded or workload.frames_returned
    if not kept_frames or not decoded_frames or decoded_frames < MIN_WASTE_RATIO * kept_frames:
        return None

    advice = catalog.DECODE_SELECTED_FRAMES
    required_frames = _TYPICAL_FRAME_STRIDE * kept_frames
    if workload.uses_seeking or any("dldoctor.video" in join_stack_names(cost) for cost in costs):
        # A seeking reader must decode the clip's whole span, whatever its stride. Only the frames between the
        # preceding keyframe and the clip are avoidable.
        avoidable_frames = decoded_frames / (workload.keyframes or 1) - _TARGET_KEYFRAME_INTERVAL
        if avoidable_frames > _TARGET_KEYFRAME_INTERVAL:
            advice = catalog.advise_reencoding(_TARGET_KEYFRAME_INTERVAL)
            required_frames = max(required_frames + _TARGET_KEYFRAME_INTERVAL / 2, decoded_frames - avoidable_frames)
        else:
            advice = catalog.CONVERT_SELECTED_FRAMES
            required_frames = decoded_frames
    elif workload.keyframes:
        # Decoding must start at the keyframe before the clip, on average half a keyframe interval earlier.
        required_frames = kept_frames + decoded_frames / workload.keyframes / 2

    saved_conversion_share = max(1 - kept_frames / (workload.frames_returned or kept_frames), 0)
    saved_decode_share = max(1 - required_frames / decoded_frames, 0)
    savings = {}
    for cost in costs:
        is_conversion = FRAME_CONVERSION_PATTERN.search(join_stack_names(cost))
        savings[cost] = saved_conversion_share if is_conversion else saved_decode_share
    location = get_top_cost(costs).location
    finding = advice.create_finding(
        f"{workload.library} decodes {decoded_frames:,.0f} frames per sample, "
        f"and {kept_frames:,.0f} are kept{format_location_suffix(location)}.",
        speedup=context.predict_savings_speedup(savings),
        location=location,
        gain=GainKind.AT_MOST,
    )
    return Detection(finding, costs)


def detect_oversized_source(context: FindingContext) -> Detection | None:
    """Detect source files with many more pixels than the model receives."""
    workload = context.workload
    if workload is None or workload.delivered is None:
        return None
    # A job that only crops needs its pixels at the original scale.
    if not any(_is_resize(cost) for cost in context.get_costs(Stage.DECODE, Stage.AUGMENT)):
        return None
    downscale_costs = [cost for cost in context.get_costs(Stage.AUGMENT) if is_downscale(cost)]
    source_size = workload.source_size or _infer_operand_size(downscale_costs)
    if source_size is None:
        return None
    height, width = source_size
    delivered = workload.delivered
    # Codecs require even dimensions.
    short_side = round(min(delivered.height, delivered.width) * _CROP_MARGIN / 2) * 2
    pixel_ratio = (min(height, width) / short_side) ** 2
    costs = context.get_costs(Stage.DECODE) + downscale_costs
    if pixel_ratio < MIN_WASTE_RATIO or context.compute_share(costs) < MIN_COST_SHARE:
        return None
    is_video = bool(workload.frames_decoded or workload.frames_returned)
    finding = catalog.advise_smaller_sources(short_side, is_video=is_video).create_finding(
        f"Sources are {height}x{width}, and the model gets {delivered.height}x{delivered.width}. "
        f"Decoding and downscaling take {context.format_cost(costs)}.",
        speedup=context.predict_savings_speedup(dict.fromkeys(costs, 1 - pixel_ratio**-_DECODE_COST_EXPONENT)),
        location=get_top_cost(costs).location,
    )
    return Detection(finding, costs)


def _is_resize(cost: StackCost) -> bool:
    return bool(_RESIZE_PATTERN.search(f"{cost.stack.transform} {join_stack_names(cost)}"))


def _infer_operand_size(costs: list[StackCost]) -> tuple[int, int] | None:
    """Return the height and width of the main operand of `costs`, or None if it is not an image."""
    operand = get_main_operand(costs)
    shape = infer_image_shape(operand.shape) if operand else None
    return (shape.height, shape.width) if shape else None


def detect_slow_decode(context: FindingContext) -> Detection | None:
    """Detect a decode stage that is expensive without a more specific cause."""
    costs = context.get_costs(Stage.DECODE)
    if not costs:
        return None
    library = get_top_cost(costs).library
    if library == "ffmpeg":
        advice = catalog.AVOID_DECODER_PROCESS
    elif library in _VIDEO_LIBRARIES or (context.workload and context.workload.frames_returned):
        advice = catalog.advise_backend_benchmark(has_recorded_run=isinstance(context, RunContext))
    else:
        advice = catalog.USE_CHEAPER_FORMAT
    subject = f"Decoding with {library}" if library else "Decoding"
    return detect_slow_stage(context, costs, subject, advice)
