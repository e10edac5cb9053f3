"""Derive the benchmark's inputs from a recorded run."""

from typing import NamedTuple

from dldoctor.analysis.ranks import require_aligned_ranks
from dldoctor.analysis.run import RunAnalysis
from dldoctor.errors import InputError
from dldoctor.records.run import Run
from dldoctor.records.stack import Stage
from dldoctor.video.benchmark.ranking import DecodeProfile
from dldoctor.video.benchmark.results import Sampling


class RecordedVideoJob(NamedTuple):
    video_paths: list[str]
    sampling: Sampling
    profile: DecodeProfile


def analyze_video_job(run: Run) -> RecordedVideoJob:
    """Return the files, clip shape and decoding cost of `run`. Raises `InputError` if it recorded no video files."""
    analysis = RunAnalysis(require_aligned_ranks(run))
    workload = analysis.workload
    breakdown = analysis.breakdown
    frames_decoded = (workload.frames_decoded or workload.frames_returned) if workload else None
    if not workload or not breakdown or not workload.library or not frames_decoded:
        raise InputError(f"{run.name} recorded no video decoding; pass the video files instead")
    if not workload.files:
        raise InputError(f"{run.name} recorded no video paths; pass the video files instead")

    def predict_training_speedup(decode_speedup: float) -> float | None:
        if not analysis.pipeline:
            return None
        saved_share = 1 - 1 / decode_speedup
        savings = [(cost, saved_share) for cost in breakdown.get_stage_costs(Stage.DECODE)]
        return analysis.predict_speedup(analysis.apply_savings(savings))

    sampling = Sampling(short_side=None)
    if clip_shape := workload.delivered:
        frame_count = round(clip_shape.frames) or sampling.frames
        sampling = Sampling(frames=frame_count, short_side=min(clip_shape.height, clip_shape.width))
    decode_stage = breakdown.summarize_stages()[Stage.DECODE]
    profile = DecodeProfile(
        library=workload.library,
        frames_decoded=frames_decoded,
        decode_share=decode_stage.share,
        decode_ms_per_sample=decode_stage.ms_per_sample or 0,
        predict_training_speedup=predict_training_speedup,
    )
    return RecordedVideoJob(workload.files, sampling, profile)
