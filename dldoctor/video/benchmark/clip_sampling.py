"""Sample the frame indices of a clip, and generate the equivalent code for the report."""

import random

from dldoctor.video.benchmark.results import EXACT_BACKEND, Sampling, SamplingPattern


def sample_indices(sampling: Sampling, frame_count: int, rng: random.Random) -> list[int]:
    """Return the indices of one random clip from a video of `frame_count` frames."""
    if sampling.pattern == SamplingPattern.UNIFORM:
        return [int((segment + rng.random()) * frame_count / sampling.frames) for segment in range(sampling.frames)]
    span = (sampling.frames - 1) * sampling.stride
    start_index = rng.randrange(max(frame_count - span, 1))
    return [min(start_index + step * sampling.stride, frame_count - 1) for step in range(sampling.frames)]


def generate_example_code(backend_name: str, sampling: Sampling) -> str:
    """Return Python source that reads one clip from `path` with `backend_name`, as `sample_indices` selects it."""
    lines = [
        "import random",
        "from dldoctor.video import count_frames, read_frames",
        "n = count_frames(path)  # cache this: counting decodes some AVI files",
    ]
    if sampling.pattern == SamplingPattern.UNIFORM:
        lines.append(
            f"indices = [int((i + random.random()) * n / {sampling.frames}) for i in range({sampling.frames})]"
        )
    else:
        span = (sampling.frames - 1) * sampling.stride
        lines.append(f"start = random.randrange(max(n - {span}, 1))")
        lines.append(f"indices = [min(start + {sampling.stride} * i, n - 1) for i in range({sampling.frames})]")
    arguments = ["path", "indices"]
    if backend_name != EXACT_BACKEND:
        arguments.append(f'backend="{backend_name}"')
    if sampling.short_side:
        arguments.append(f"short_side={sampling.short_side}")
    lines.append(f"clip = read_frames({', '.join(arguments)})")
    return "\n".join(lines)
