"""Any log content yields a valid report or a one-line error."""

import random
import re

import pytest

from dldoctor.errors import InputError
from dldoctor.render.logs import render_log
from dldoctor.results import Verdict
from dldoctor.sources.logs import FieldNames

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CSV_HEADER = "epoch,step,step_time,data_time,\n"
TEMPLATES = [
    "Epoch: [{epoch}]  [{step}/50]  eta: 0:01:02  time: {time}  data: {data}",
    "Epoch: [{epoch}][{step}/50] Time 1.0 ({time}) Data 1.0 ({data})",
    "Epoch [{epoch}][{step}/50] eta: 0:01:02, time: {time}, data_time: {data}",
    "eta: 0:01:02  iter: {step}  time: 1.0 ({time})  data: 1.0 ({data})",
    "eta: 0:01:02  iter: {step}  total_loss: 1  time: {time}  data_time: {data}",
    "Train Epoch: {epoch} [{step}/50 (1%)] Data (t): {data} Batch (t): {time}",
    "ppocr epoch: [{epoch}/9], global_step: {step}, avg_reader_cost: {data} s, avg_batch_cost: {time} s",
    "step:{step} updt_s:{time} data_s:{data}",
    '[06/18 21:0{epoch}:00] "_type": "train_iter", "dt": {time}, "dt_data": {data}, "iter": "{step}/50"',
    "2024-06-18 21:0{epoch}:00,123 [epoch: {epoch}, iter: {step}] [time (data): {time} ({data})]",
    "Train: [{epoch}/9][{step}/50] Data 1.0 ({data}) Batch 1.0 ({time})",
    "get_train_batch | {data} | {time}\nrun_training_batch | {time} | {data}",
    "{epoch},{step},{time},{data}",
]
TIME_VALUES = ["0.0", "0.001", "0.5", "2.0", "1e-30", "1e-320", "9e99", "1e308", "1e999"]
CORRUPT_TOKENS = [
    b"",
    b"nan",
    b"-1",
    b"9" * 30,
    b"1,000",
    b"2K",
    b'"',
    b";",
    b"\r",
    b"\0",
    b"\xff",
    b"\x1b[",
    b"\nval ",
]
CORRUPTION_RATE = 0.05
OVERRIDES = [FieldNames(), FieldNames(step="time", data="data"), FieldNames(data="([")]


def generate_random_log(rng, template):
    lines = [CSV_HEADER]
    for _ in range(rng.randrange(15)):
        epoch = rng.randrange(3)
        step = rng.choice([0, 1, 10, 20, 50, 999])
        step_time, data_time = rng.choices(TIME_VALUES, k=2)
        lines.append(template.format(epoch=epoch, step=step, time=step_time, data=data_time) + "\n")
    return "".join(lines).encode()


def corrupt_log(rng, content):
    """Replace random numbers and whitespace in `content`, and truncate it."""

    def replace_token(match):
        return rng.choice(CORRUPT_TOKENS) if rng.random() < CORRUPTION_RATE else match[0]

    content = re.sub(rb"[\d.]+|\s", replace_token, content)
    return content[: rng.randint(len(content) // 2, len(content))]


def assert_valid_report(diagnosis):
    if diagnosis.verdict == Verdict.INCONCLUSIVE:
        assert diagnosis.reason
    else:
        assert 0 <= diagnosis.data_wait_share <= 1
    assert diagnosis.verdict.upper() in render_log(diagnosis).plain


@pytest.mark.parametrize("template", TEMPLATES)
def test_random_values(diagnose_content, template):
    rng = random.Random(0)
    for _ in range(25):
        assert_valid_report(diagnose_content(generate_random_log(rng, template)))


@pytest.mark.parametrize("template", TEMPLATES)
def test_corrupt_log(diagnose_content, template):
    rng = random.Random(0)
    for overrides in OVERRIDES * 4:
        content = generate_random_log(rng, template) + generate_random_log(rng, rng.choice(TEMPLATES))
        try:
            diagnosis = diagnose_content(corrupt_log(rng, content), overrides)
        except InputError as error:
            assert "\n" not in str(error)
        else:
            assert_valid_report(diagnosis)
