"""Assign a stage to a stack. The libraries that it calls take precedence over its function names."""

import re
from functools import lru_cache
from typing import NamedTuple

from dldoctor.records.stack import Frame, Stack, Stage, is_user_file


class StackClassification(NamedTuple):
    stage: Stage
    library: str | None = None
    """The decoder, if `stage` is `Stage.DECODE` and the decoder is known."""


def compile_prefixes(*patterns: str) -> re.Pattern[str]:
    """Compile a regex that matches a dotted name equal to, or nested under, one of `patterns`."""
    return re.compile(rf"(?:{'|'.join(patterns)})(?:\.|$)")


_DECODERS = {
    "PyAV": compile_prefixes("av", r"dldoctor\.video"),
    "decord": compile_prefixes("decord"),
    "torchcodec": compile_prefixes("torchcodec"),
    "OpenCV": compile_prefixes(r"cv2\.(imread\w*|imdecode\w*|VideoCapture)"),
    "PIL": compile_prefixes(
        r"PIL\.(ImageFile|\w+ImagePlugin|Image\.(open|preinit|init))", "pillow_heif", "pillow_avif"
    ),
    "torchvision.io": compile_prefixes(r"torchvision\.io(?!\.image\.read_file)"),
    "soundfile": compile_prefixes("soundfile"),
    "torchaudio": compile_prefixes(r"torchaudio\.(load\w*|_?backend|io|_torchcodec)", "torio"),
    "librosa": compile_prefixes(r"librosa\.core\.audio\.\w*load", "audioread"),
    "an audio reader": compile_prefixes(
        "wave", r"scipy\.io\.wavfile", r"pydub\.audio_segment\.from_\w+", r"pedalboard\w*\.io"
    ),
    "ffmpeg": compile_prefixes(r"ffmpeg\._run", "imageio_ffmpeg", r"moviepy\.\w+\.io", r"skvideo\.io"),
    "an image reader": compile_prefixes(
        "imageio", r"skimage\.io", "tifffile", "turbojpeg", "simplejpeg", "pydicom", "nibabel"
    ),
    "a decompressor": compile_prefixes(
        "zlib", "bz2", "lzma", r"_?(zstandard|lz4|blosc2?|numcodecs|bz2|lzma)", r"gzip\.(read|decompress)"
    ),
}
_FILE_APIS = r"""
    _?io\.(open|Buffered\w+|FileIO|TextIOWrapper) builtins\.open genericpath glob shutil tarfile zipfile mmap
    (os|posix|nt)\.(read|pread|open|l?stat|listdir|scandir|walk) os\.path\.(exists|isfile|isdir|getsize)
    pathlib\.[\w.]*(read_bytes|read_text|open|stat|exists|iterdir|glob) torchvision\.io\.image\.read_file
"""
_NETWORK_APIS = r"""
    _?socket _?ssl asyncio\.(streams|selector_events|sslproto) aiofiles aiobotocore
    http\.client urllib3? requests httpx httpcore aiohttp boto3 botocore s3transfer s3fs
    s3torchconnector gcsfs google\.cloud azure smart_open redis pymongo psycopg2?
"""
_STORAGE_APIS = r"""
    fsspec _?sqlite3 lmdb h5py zarr safetensors torch\.serialization pyarrow\.parquet
    numpy\.(memmap|load|fromfile|lib\._?format\w*|lib\._?npyio\w*|_?core\.memmap)
    webdataset\.(gopen|tariterators\.tar_file_iterator)
    datasets\.(table|formatting\.formatting\.(query_table|extract_\w+))
"""
_ARRAY_APIS = r"""
    numpy torch(?!\.utils\.data) torchvision(?!\.datasets) torchaudio PIL cv2 scipy skimage albumentations
    albucore kornia einops librosa imgaug audiomentations (monai|pytorchvideo)\.transforms mmcv\.image
    timm\.data\.(transforms|auto_augment|random_erasing)
"""
_READ_CALL = compile_prefixes(*(_FILE_APIS + _NETWORK_APIS + _STORAGE_APIS).split())
_NETWORK_CALL = compile_prefixes(*_NETWORK_APIS.split())
_ARRAY_CALL = compile_prefixes(*_ARRAY_APIS.split())
_OVERHEAD_CALL = compile_prefixes(
    "gc", r"time\.sleep", "logging", r"builtins\.print", r"copy\.deepcopy", r"_?(frozen_)?importlib\w*"
)
_READ_FUNCTION = re.compile(r"(?<![a-z])(read|fetch|download|store|storage|remote)", re.IGNORECASE)
_AUGMENT_FUNCTION = re.compile(
    r"aug|transform|crop|flip|jitter|resiz|normali[sz]|rotat|blur|noise|mixup|cutmix|erase", re.IGNORECASE
)
_DECODE_COMMAND = re.compile(r"ffmpeg|ffprobe|avconv|sox|flac|mpg123|gst-launch")
_READ_COMMAND = re.compile(r"curl|wget|aws|gsutil|gcloud|s5cmd|rclone|cat|hdfs|ssh|scp|ais")
# These count as libraries even when they are imported from a source checkout.
_LIBRARY_MODULE_PREFIXES = ("torch", "dldoctor.video", "decord")


@lru_cache(maxsize=4096)
def classify_stack(stack: Stack, in_io: bool = False) -> StackClassification:
    """Return the stage of `stack` and its decoder library. `in_io` means the thread was blocked on a file or socket."""
    if stack.label and stack.label in Stage:
        return StackClassification(Stage(stack.label))
    if stack.command:
        return _classify_command(stack.command)
    names = [*stack.referenced_names, *map(_get_library_name, reversed(stack.frames))]
    if any(frame.module == "multiprocessing.queues" for frame in stack.frames):  # Its pipe is not storage.
        return StackClassification(Stage.OTHER)
    # Native decoders do their own file I/O. Under `attach`, Python 3.10 implements time.sleep with select().
    if in_io and not is_import_stack(stack) and "time.sleep" not in names:
        return StackClassification(Stage.READ)
    if _is_waiting_in_event_loop(stack):
        return StackClassification(Stage.READ)
    if classification := _classify_read_or_decode(names):
        return classification
    if "PIL.Image.convert" in names and not stack.transform and _is_conversion_after_open(stack):
        return StackClassification(Stage.DECODE, "PIL")
    return StackClassification(_get_processing_stage(stack, names))


def is_import_stack(stack: Stack) -> bool:
    """Return whether `stack` is importing a module."""
    return any(frame.file.startswith("<frozen importlib") for frame in stack.frames)


def _is_waiting_in_event_loop(stack: Stack) -> bool:
    """Return whether `stack` is in asyncio's poll. Suspended coroutines have no frames, so it shows no read call."""
    modules = [frame.module for frame in stack.frames[-2:]]
    return modules in (["asyncio.base_events", "selectors"], ["asyncio.base_events", "asyncio.windows_events"])


def _classify_command(command: str) -> StackClassification:
    if _DECODE_COMMAND.search(command):
        return StackClassification(Stage.DECODE, "ffmpeg" if "ff" in command else command)
    if _READ_COMMAND.fullmatch(command):
        return StackClassification(Stage.READ)
    return StackClassification(Stage.OTHER)


def _classify_read_or_decode(names: list[str]) -> StackClassification | None:
    """Classify by the first decoder or read call in `names`, which is ordered innermost first."""
    for name in names:
        if library := _find_decoder([name]):
            return StackClassification(Stage.DECODE, library)
        if _NETWORK_CALL.match(name):
            return StackClassification(Stage.READ)
        if _READ_CALL.match(name):
            # A decoder's non-blocking read from memory or the page cache is part of decoding.
            library = _find_decoder(names)
            return StackClassification(Stage.DECODE if library else Stage.READ, library)
    return None


def _get_processing_stage(stack: Stack, names: list[str]) -> Stage:
    """Return the stage of a `stack` whose dotted `names` include no decoder and no read call."""
    if stack.in_collate:
        return Stage.COLLATE
    user_functions = " ".join(frame.function for frame in stack.frames if is_user_file(frame.file))
    if "time.sleep" in names and _READ_FUNCTION.search(user_functions):  # Retry backoff, or polling of a store.
        return Stage.READ
    if any(map(_OVERHEAD_CALL.match, names)):
        return Stage.OTHER
    if stack.transform or any(map(_ARRAY_CALL.match, names)) or _AUGMENT_FUNCTION.search(user_functions):
        return Stage.AUGMENT
    return Stage.OTHER


def _get_library_name(frame: Frame) -> str:
    """Return "module.function" for `frame`, or "" for user code, which may shadow a library as datasets.py does."""
    if is_user_file(frame.file) and not frame.module.startswith(_LIBRARY_MODULE_PREFIXES):
        return ""
    return f"{frame.module}.{frame.function}"


def _find_decoder(names: list[str]) -> str | None:
    """Return the library of the first dotted name in `names` that belongs to a decoder."""
    for name in names:
        for library, pattern in _DECODERS.items():
            if pattern.match(name):
                return library
    return None


def _is_conversion_after_open(stack: Stack) -> bool:
    """Return whether `stack` is in `Image.open(path).convert("RGB")`, which is decoding, as it is for a video frame."""
    return stack.source is None or "RGB" in stack.source or any("loader" in frame.function for frame in stack.frames)
