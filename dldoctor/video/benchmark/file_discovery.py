"""Find videos in directories and in Kinetics-style list files."""

import codecs
import os
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dldoctor.errors import InputError

_VIDEO_SUFFIXES = "3gp|avi|flv|m2ts|m4v|mkv|mov|mp4|mpeg|mpg|mts|ogv|ts|webm|wmv"
_VIDEO_FILE_NAME = re.compile(rf"\.({_VIDEO_SUFFIXES})$", re.IGNORECASE)
_LINE_THROUGH_PATH = re.compile(rf".*?\.({_VIDEO_SUFFIXES})(?=$|[\s,;|\"'])", re.IGNORECASE)
_COLUMN_START = re.compile(r"^|(?<=[\s,;|\"'])")
_LIST_SUFFIXES = (".csv", ".list", ".lst", ".tsv", ".txt")


class VideoEntry(NamedTuple):
    """A video whose path is resolved on demand, because a list file may have many more lines than are sampled."""

    # A path, or a line of a list file up to the end of the path.
    text: str
    # For a line of a list file, the directories that the path may be relative to.
    base_directories: tuple[str, ...] = ()

    def resolve_path(self) -> str:
        """Return the path of the video, or raise `InputError` if a listed file does not exist.

        Paths may contain delimiters and may follow other columns, so each possible start is tested on disk.
        """
        if not self.base_directories:
            return self.text
        for match in _COLUMN_START.finditer(self.text):
            for directory in self.base_directories:
                path = os.path.join(directory, self.text[match.start() :])
                if os.path.isfile(path):
                    return path
        raise InputError(
            f"{self.text} is listed, but is not in {self.base_directories[0] or '.'}; "
            "pass the base directory of the list's paths with --root"
        )


def find_videos(input_paths: Sequence[str], root_directory: str | None = None) -> list[VideoEntry]:
    """Return the shuffled videos of `input_paths`, which are video files, directories or list files.

    Paths in a list file are relative to `root_directory`, by default the list's directory or the current one.
    """
    entries: set[VideoEntry] = set()
    for input_path in input_paths:
        if os.path.isdir(input_path):
            video_paths = list(_iter_video_paths(input_path))
            if not video_paths:
                raise InputError(f"{input_path} contains no video files; pass video files or a directory of them")
            entries.update(VideoEntry(path) for path in video_paths)
        elif not os.path.exists(input_path):
            raise InputError(f"{input_path} does not exist; pass videos, a directory, a list file or a recorded run")
        elif input_path.lower().endswith(_LIST_SUFFIXES):
            entries.update(_read_list_file(input_path, root_directory))
        else:
            entries.add(VideoEntry(input_path))
    return shuffle_entries(entries)


def shuffle_entries(entries: set[VideoEntry]) -> list[VideoEntry]:
    """Return `entries` in a deterministic random order, so that any prefix is an unbiased sample."""
    return random.Random(0).sample(sorted(entries), len(entries))


def _iter_video_paths(top_directory: str) -> Iterator[str]:
    """Yield the videos under `top_directory`, following symlinks once and skipping hidden entries."""
    visited_directories = set()
    for directory, subdirectories, file_names in os.walk(top_directory, followlinks=True):
        real_path = os.path.realpath(directory)
        if real_path in visited_directories:
            subdirectories.clear()
            continue
        visited_directories.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        for file_name in file_names:
            if _VIDEO_FILE_NAME.search(file_name) and not file_name.startswith("."):
                yield os.path.join(directory, file_name)


def _read_list_file(list_path: str, root_directory: str | None) -> list[VideoEntry]:
    try:
        data = Path(list_path).read_bytes()
    except OSError as error:
        raise InputError(f"{list_path} cannot be read ({error.strerror}); check its permissions") from None
    text = os.fsdecode(data.removeprefix(codecs.BOM_UTF8))  # The file system encoding preserves non-UTF-8 paths.
    base_directories = (root_directory,) if root_directory else (os.path.dirname(list_path), "")
    entries = []
    for line in map(str.strip, text.splitlines()):
        if line.startswith("#"):
            continue
        if match := _LINE_THROUGH_PATH.match(line):
            entries.append(VideoEntry(match[0], base_directories))
    if not entries:
        raise InputError(f"{list_path} lists no video; expected UTF-8 text with lines such as 'train/a.mp4 7'")
    return entries
