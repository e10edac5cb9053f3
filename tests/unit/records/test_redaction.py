"""Redaction of source lines, paths and events. All secrets are generated from a seed."""

import base64
import random
import string
from pathlib import PurePosixPath

import msgspec
import pytest

from dldoctor.records import events
from dldoctor.records.path_redaction import find_file_path, redact_path
from dldoctor.records.redaction import redact_event
from dldoctor.records.source_redaction import MAX_SOURCE_LENGTH, RedactedSource, redact_source
from dldoctor.records.stack import Stack

SEEDS = range(30)
SOURCE_TEMPLATES = [
    'get(url, headers={"Authorization": "Bearer SECRET"})',
    "get(f'https://host/{name}.mp4?sig=SECRET')",
    'get(f"{row["url"]}?sig=SECRET")',
    "get(f\"{sign('SECRET')}\")",
    'get(rb"SECRET", t"{x} SECRET")',
    'get("a \\" SECRET")',
    'get("""SECRET""", 1)',
    'query = """SECRET',
    'SECRET""".format(x)',
    'x=SECRET """.format(x)',
    "Authorization: Bearer SECRET {token()}",
    '"SECRET",',
    'headers={"SECRET": 1})',
    'get(row["SECRET"])',
    "read(path)  # was SECRET",
    "read(path)  # SECRET",
    'connect("postgres://user:SECRET@host/db',
    f'get({"x + " * 47}"SECRET")',
]
SHORT_SECRET_TEMPLATES = [
    'password = "SECRET"',
    'open_archive(path, pwd=b"SECRET")',
    'Client(apiKey="SECRET")',
    'get(url, auth=("bob", "SECRET"))',
    'get(url, params={"token": "SECRET"})',
    'os.environ.get("HF_TOKEN", "SECRET")',
    'config["secret"] = "SECRET"',
    'self.client.login("bob", "SECRET")',
    'run(["mysql", "-p", "SECRET"])',
    "read(password)  # SECRET",
]
PATH_TEMPLATES = [
    "s3://id:SECRET@bucket/a.mp4",
    "s3://id:a/SECRET@bucket/a.mp4",
    "s3://id:SECRET/a@b@bucket/a.mp4",
    "https://id:SECRET?a@host/a.mp4",
    "https://id:SECRET#a@host/a.mp4",
    "https://SECRET@host/a.mp4",
    "https://host/a.mp4?sig=SECRET",
    "https://host/a.mp4?user=a@b.org&sig=SECRET",
    "https://host/a.mp4#SECRET",
    "https://host/a.mp4;session=SECRET",
    "https://host.org/hooks/SECRET/a.mp4",
    "jdbc:sqlserver://host;user=id;password=a@SECRET",
    "/vsicurl/https://id:SECRET@host/a.tif",
    "zip://a.jpg::simplecache::s3://id:a/SECRET@bucket/a.zip",
    "tar://a.jpg::https://host/a.tar?sig=SECRET",
    "pipe:curl -H 'Authorization: Bearer SECRET' https://host/a.tar",
    "pipe:curl 'https://host/a.tar?sig=SECRET' || true",
    "pipe:fetch --token SECRET a.tar",
    "pipe:curl -H 'SECRET",
    "curl -u id:SECRET https://host/a.tar",
    "id:SECRET@host:/data/a.mp4",
    "videos/a.mp4?sig=SECRET",
    "data:image/png;base64,SECRET",
]
TEXT_TEMPLATES = [
    "SECRET",
    "/SECRET",
    "Message SECRET, reply to someone@example.com",
    "SECRET@example.com",
    "eyJGQUtFIjoiRkFLRSJ9.SECRET.abcdefgh",
    "please read SECRET in the attached report.pdf",
    "/imagine SECRET as a cat.png",
    "https://host.org is where SECRET lives",
    "/password-reset/SECRET",
    "Note:/SECRET",
    "/9j/SECRET/2Q",
    "SECRET\n/data/a.mp4",
]
ORDINARY_LINES = [
    'image = Image.open(io.BytesIO(store[key])).convert("RGB")',
    'with open(path, "rb") as file:',
    'image = sample["image"][:, :224, :224] / 255',
    'path = os.path.join(root, key + ".jpg")',
    'connection.request("GET", f"/{index}.jpg")',
    'frames = [f.to_ndarray(format="rgb24") for f in container.decode(video=0) if f is not None]',
    'tokens = tokenizer(row["text"], padding="max_length", return_tensors="pt")',
    'return {"pixel_values": x, "label": y}',
    'x = rearrange(x, "t h w c -> c t h w")',
    'reader = VideoReader(str(ROOT / "bikes.mp4"))',
    "x = a @ b if a.ndim == 2 else a * 1e-3  # augment",
]
ORDINARY_PATHS = [
    "/data/clip 37.mp4",
    "videos/a.mp4",
    "clips/a b.mp4",
    "a.JPEG",
    "videos/a.r3d",
    "/data/Rock & Roll (live) #2, part 1?.mkv",
    "/data/shards/00017",
    "/data/icon@2x.png",
    "/data/2024-01-01T10:00:00/a.npy",
    "C:\\data\\a.mp4",
    "s3://bucket/my clip.mp4",
    "https://host.org:8080/a",
    "hf://datasets/org/name@main/a.parquet",
    "zip://a.jpg::simplecache::s3://bucket/a.zip",
]


def generate_secret(seed):
    return "aB3" + "".join(random.Random(seed).choices(string.ascii_letters + string.digits, k=24))


def assert_removed(secret, redact, template):
    """Check that not even a part of `secret` remains, and that a second pass changes nothing."""
    redacted = redact(template.replace("SECRET", secret))
    assert secret[:6] not in redacted
    assert secret[-6:] not in redacted
    assert redact(redacted) == redacted


@pytest.mark.parametrize("template", SOURCE_TEMPLATES)
def test_source_secret_removed(template):
    for seed in SEEDS:
        assert_removed(generate_secret(seed), redact_source, template)


@pytest.mark.parametrize("template", SHORT_SECRET_TEMPLATES)
def test_source_short_secret_removed(template):
    for seed in SEEDS:
        assert_removed("".join(random.Random(seed).choices(string.ascii_lowercase, k=7)), redact_source, template)


@pytest.mark.parametrize(
    "source",
    [
        'get("""\nswordfish{sign()}\n""")',
        "get('''a # \"\nswordfish''')",
        'get("a \\\nswordfish")',
        'client.login(\n"swordfish", read()\n)',
    ],
)
def test_source_secret_from_earlier_line_removed(source):
    assert "swordfish" not in RedactedSource(source.split("\n")).get_line(2)


def test_source_after_closed_literals_unchanged():
    lines = ['"""It\'s a', 'docstring."""', "# it's a comment", 'x = f"{a:#x} {b["c"]} {{"', ORDINARY_LINES[0]]
    assert RedactedSource(lines).get_line(len(lines)) == ORDINARY_LINES[0]


@pytest.mark.parametrize("line", ORDINARY_LINES)
def test_ordinary_line_unchanged(line):
    assert redact_source(line) == line


def test_source_redaction_is_idempotent_and_bounded():
    generator = random.Random(0)
    for _ in range(1000):
        line = "; ".join(generator.choices(SOURCE_TEMPLATES + ORDINARY_LINES * 3, k=generator.randint(1, 6)))
        redacted = redact_source(line[: generator.randint(1, 400)])
        assert len(redacted) <= MAX_SOURCE_LENGTH
        assert redact_source(redacted) == redacted


@pytest.mark.parametrize("template", PATH_TEMPLATES)
def test_path_secret_removed(template):
    for seed in SEEDS:
        secret = generate_secret(seed)
        assert_removed(secret, redact_path, template)
        path = template.replace("SECRET", secret)
        assert secret not in str(find_file_path([path]))
        assert secret not in find_file_path([PurePosixPath(path)])


@pytest.mark.parametrize("template", TEXT_TEMPLATES)
def test_text_is_not_a_path(template):
    assert find_file_path(template.replace("SECRET", generate_secret(seed)) for seed in SEEDS) is None


def test_base64_is_not_a_path():
    generator = random.Random(0)
    assert find_file_path(base64.b64encode(b"\xff" + generator.randbytes(29)).decode() for _ in range(1000)) is None


@pytest.mark.parametrize("path", ORDINARY_PATHS)
def test_ordinary_path_unchanged(path):
    assert find_file_path(["rgb24", "0.5", "", 3, path]) == path


def test_url_keeps_host_and_path():
    assert redact_path("s3://id:a/b@c@bucket/a.mp4?sig=1") == "s3://bucket/a.mp4"
    assert redact_path("pipe:curl -s -H 'A: b' https://host/a.tar?c=d") == "pipe:https://host/a.tar"


def test_known_path_survives_event_redaction():
    state = events.WorkerState(pid=1, file=find_file_path([PurePosixPath("shards/17")]))
    event = events.WorkerFailed(timestamp=0, loader_id=0, state=state, context=events.HangContext())
    assert redact_event(event).state.file == "./shards/17"


def test_event_secrets_removed():
    secret = generate_secret(0)
    url = f"s3://id:a/{secret}@bucket/a.mp4"
    stack = Stack(frames=(), source=f'get("{secret}")', command=f"{secret}'", custom_label=f"load {url}")
    state = events.WorkerState(pid=1, file=f"{secret} wrote to someone@example.com", stack=stack)
    context = events.HangContext()
    for event in [
        events.StackDefinition(timestamp=0, id=1, stack=stack),
        events.SlowSampleDetected(timestamp=0, seconds=1, baseline_s=0.1, file=url),
        events.BatchStatistics(timestamp=0, batch_number=0, sample_count=1, batch_size=1, files=[url]),
        events.WorkerFailed(timestamp=0, loader_id=0, state=state, context=context),
        events.HangDetected(
            timestamp=0, loader_id=0, request_time=0, max_previous_wait_s=1, blocked_processes=[state], context=context
        ),
    ]:
        redacted = redact_event(event)
        assert secret.encode() not in msgspec.json.encode(redacted)
        assert redact_event(redacted) == redacted
