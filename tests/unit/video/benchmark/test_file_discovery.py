import pytest

from dldoctor.errors import InputError
from dldoctor.video.benchmark.file_discovery import find_videos

VIDEO_NAMES = ["air drumming/a b.mp4", "café/x,y.AVI"]


@pytest.fixture
def data_directory(tmp_path):
    directory = tmp_path / "data"
    for name in [*VIDEO_NAMES, "café/._x.mp4", "café/notes.md"]:
        (directory / name).parent.mkdir(exist_ok=True, parents=True)
        (directory / name).touch()
    return directory


def find_video_paths(*input_paths, root_directory=None):
    entries = find_videos([str(path) for path in input_paths], root_directory)
    return sorted(entry.resolve_path() for entry in entries)


@pytest.mark.parametrize(
    "template",
    [
        "{} 0\n{} 12\n",
        "{}\n{}",
        "\ufeff{} 0 4 7\r\n\r\n# old.mp4 1\r\n  {}\t1\r\n",
        'path,label\n{},0\n"{}",1\n',
        "Training set\n\nid;path;label\n1;{};drums\n2;{};cups\n",
    ],
)
def test_list_file_formats(data_directory, template):
    list_path = data_directory / "train.csv"
    list_path.write_bytes(template.format(*VIDEO_NAMES).encode())

    assert find_video_paths(list_path) == [str(data_directory / name) for name in VIDEO_NAMES]


def test_list_file_requires_root(data_directory, tmp_path):
    list_path = tmp_path / "train.txt"
    list_path.write_text(f"{VIDEO_NAMES[0]} 0\n")

    with pytest.raises(InputError, match=r"a b\.mp4 .* --root"):
        find_video_paths(list_path)
    assert find_video_paths(list_path, root_directory=str(data_directory)) == [str(data_directory / VIDEO_NAMES[0])]


def test_directory_with_symlink_cycle(data_directory):
    (data_directory / "café" / "loop").symlink_to(data_directory)

    paths = find_video_paths(data_directory, data_directory / VIDEO_NAMES[0])

    assert paths == [str(data_directory / name) for name in VIDEO_NAMES]


def test_deterministic_shuffle(tmp_path):
    list_path = tmp_path / "train.txt"
    list_path.write_text("".join(f"{index:04}.mp4 0\n" for index in range(5000)))

    entries = find_videos([str(list_path)])[:10]

    assert entries == find_videos([str(list_path)])[:10]
    assert min(entry.text for entry in entries) < "2500"
    assert max(entry.text for entry in entries) > "2500"


@pytest.mark.parametrize(("name", "cause"), [("ids.csv", "no video"), ("", "no video"), ("missing", "not exist")])
def test_input_without_videos(tmp_path, name, cause):
    (tmp_path / "ids.csv").write_text("label,youtube_id\nabseiling,-3B32lodo2M\n")

    with pytest.raises(InputError, match=cause) as error_info:
        find_video_paths(tmp_path / name)

    assert str(tmp_path / name) in str(error_info.value)
