"""Recognize paths and URLs among a job's values, and remove their credentials.

The file system is never accessed, since it may be the cause of a hang.
"""

import re
import shlex
from collections.abc import Iterable
from pathlib import PurePath

MASK = "***"
MAX_PATH_LENGTH = 1024
TOKEN_PATTERN = re.compile(
    r"(?<![A-Za-z0-9])(?:eyJ[\w.-]{10,}|(?:hf|gh[opsu])_[A-Za-z0-9]{20,}|(?:sk|xox[abp])-[\w-]{20,}|A[KS]IA[A-Z0-9]{16})"
)
"""A JWT, or an API key with a well-known prefix."""
DATA_EXTENSION_PATTERN = re.compile(
    r"\.(?:jpe?g|jp2|jxl|png|bmp|gif|tiff?|webp|avif|hei[cf]|exr|hdr|p[bgpf]m|dng|raw|dcm|nii|nrrd|mh[ad]|svs|fits"
    r"|mp[34]|m4[av]|mkv|avi|mov|webm|flv|wmv|mpe?g|m?ts|m3u8|3gp|h26[45]|y4m|yuv|wav|flac|og[agv]|opus|aac|sph|midi?"
    r"|np[yz]|pth?|ckpt|safetensors|pkl|pickle|bin|dat|idx|rec|tfrecords?|mds|beton|h5|hdf5?|nc|mat|zarr|l?mdb|db|sqlite3?"
    r"|parquet|arrow|feather|avro|orc|lance|msgpack|[ct]sv|jsonl?|xml|ya?ml|txt|pdf|ply|pcd|obj|la[sz]|flo|pdb|cif|fasta"
    r"|tar|t?gz|zip|bz2|xz|zstd?|lz4|fifo|pipe|lock)\Z",
    re.IGNORECASE,
)

_PIPE_PREFIX = "pipe:"
# A prefix such as "/vsicurl/" or "simplecache::" may precede the scheme. PurePath collapses "://" to ":/".
_URL = re.compile(r"(?P<prefix>[\w+.:/-]*?[A-Za-z][A-Za-z0-9]:/+)(?P<rest>.*)", re.DOTALL)
_FSSPEC_SEPARATOR = re.compile(r"::(?=(?:\w+::)*[\w+]+://)")
# The "@" follows a host or a Hugging Face repository, as in host.org/icon@2x.png or datasets/name@revision.
_AT_SIGN_IN_PATH = re.compile(r"(?:datasets|[\w-]+(?:\.[\w-]+)+)/[^:]*")
_QUERY_START = re.compile(r"[?#]|[;&\s](?=[\w-]+=)")
_EMBEDDED_URL = re.compile(r"://|\s\w{2,}:/")
_RANDOM_SEGMENT = re.compile(r"(?<=/)(?=[^/]*[a-z])(?=[^/]*[A-Z])(?=[^/]*\d)[\w:-]*[A-Za-z0-9]{20}[\w=-]*(?=/|\Z)")
_SCHEMELESS_SECRETS = re.compile(r"\A[^/\\:]{2,}:.*@|\?[\w-]+=.*", re.DOTALL)
_ANCHORED_PATH = re.compile(r"(?:~|\.\.?|[A-Za-z]:)?[/\\]+(?:[^\s/\\]+[/\\].+|[^\s/\\]+)")
_PLAIN_PATH = re.compile(r"(?:[A-Za-z]:)?[\w.~/\\-]+")
_RELATIVE_PATH = re.compile(r"[\w.-]+(?:[/\\][\w.,=+()\[\] -]+)*")
_ANY_EXTENSION = re.compile(r"/[\w.-]+\.[a-z][a-z0-9]{0,5}\Z")
_MAX_RELATIVE_PATH_SPACES = 2
_BASE64 = re.compile(r"(?=.*[a-z])(?=.*[A-Z])[A-Za-z0-9/]{16,}")


def redact_path(path: str) -> str:
    """Return `path`, which is known to name a file, without credentials, query or fragment.

    A shell command, such as WebDataset's "pipe:curl ...", is reduced to its last URL.
    """
    if ":" not in path and "?" not in path:
        return path
    if path.startswith(_PIPE_PREFIX):
        return _PIPE_PREFIX + _extract_command_url(path.removeprefix(_PIPE_PREFIX))
    if path.startswith("data:"):
        return f"data:{MASK}"
    if _URL.match(path):
        return "::".join(map(_redact_url, _FSSPEC_SEPARATOR.split(path)))
    if _EMBEDDED_URL.search(path):
        return _extract_command_url(path)
    return _SCHEMELESS_SECRETS.sub("", path)


def find_file_path(values: Iterable[object]) -> str | None:
    """Return the first of `values` that is a PurePath or has the form of a path or a URL, redacted."""
    for value in values:
        # isinstance() would read `value.__class__`, which runs code in a proxy object.
        if issubclass(type(value), PurePath):
            return anchor_path(redact_path(str(value)))
        if issubclass(type(value), str) and is_file_path(str(value)):
            return redact_path(str(value))
    return None


def anchor_path(path: str) -> str:
    """Prefix the relative `path` with "./" if a reader of the run could not otherwise distinguish it from text."""
    if path.startswith(("/", "./")) or ":" in path or is_file_path(path):
        return path
    return f"./{path}"


def is_file_path(text: str) -> bool:
    """Return whether `text`, which may also be sample text or a secret, clearly has the form of a path or a URL."""
    if len(text) >= MAX_PATH_LENGTH or not text.isprintable():
        return False
    if text.startswith(_PIPE_PREFIX):
        return True
    if _URL.match(text):
        if " " not in text:
            return "://" in text or bool(DATA_EXTENSION_PATTERN.search(text))
        return text.count(" ") <= _MAX_RELATIVE_PATH_SPACES and bool(DATA_EXTENSION_PATTERN.search(text))
    if TOKEN_PATTERN.search(text):
        return False
    if not DATA_EXTENSION_PATTERN.search(text):
        return _is_plain_path(text)
    if _ANCHORED_PATH.fullmatch(text):
        return True
    return bool(_RELATIVE_PATH.fullmatch(text)) and text.count(" ") <= _MAX_RELATIVE_PATH_SPACES


def _is_plain_path(text: str) -> bool:
    """Return whether `text`, which has no known extension, is a path with a directory and no unusual character."""
    if not _PLAIN_PATH.fullmatch(text) or _BASE64.fullmatch(text) or _RANDOM_SEGMENT.search(text):
        return False
    if _ANY_EXTENSION.search(text):
        return True
    return bool(_ANCHORED_PATH.fullmatch(text)) and text.count("/") + text.count("\\") > 1


def _redact_url(url: str) -> str:
    match = _URL.fullmatch(url)
    if match is None:
        return url if url.isidentifier() else MASK  # An fsspec protocol, such as "simplecache".
    prefix = match["prefix"]
    location, *query = _QUERY_START.split(match["rest"], maxsplit=1)
    if query and "@" in query[0] and (":" in location or "/" not in location):
        return prefix + MASK  # The delimiter may be part of a password.
    if not _AT_SIGN_IN_PATH.fullmatch(location):
        location = location.rpartition("@")[2]
    if prefix.rstrip(":/").endswith(("http", "https")):
        location = _RANDOM_SEGMENT.sub(MASK, location)
    return prefix + TOKEN_PATTERN.sub(MASK, location)


def _extract_command_url(command: str) -> str:
    """Return the last URL in the shell `command`, redacted, or MASK if it has none."""
    if _URL.match(command) and not re.search(r"\s", command):
        return redact_path(command)
    try:
        arguments = shlex.split(command)
    except ValueError:
        return MASK
    for argument in reversed(arguments):
        if re.fullmatch(r"\w+://[^\s'\"]+", argument):
            return redact_path(argument)
    return MASK
