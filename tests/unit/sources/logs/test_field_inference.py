"""An ambiguous log yields the true data share, or an error that names the option that resolves it."""

import random
import statistics
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from dldoctor.results import Verdict
from dldoctor.sources.logs import FieldNames, messages
from dldoctor.sources.logs.field_inference import FieldError, FieldInterpretation

COMPUTE_S = 0.3
STEPS_PER_EPOCH = 200
LOG_INTERVAL = 10
SHARE_TOLERANCE = 0.012


class SimulatedLog(NamedTuple):
    text: str
    expected_share: float


def format_timestamp(seconds):
    minutes, seconds = divmod(int(seconds), 60)
    return f"10:{minutes:02}:{seconds:02}"


def simulate_log(
    template, *, interval=LOG_INTERVAL, zero_based=False, epoch_count=3, wait_s=0.2, periodic=False, warm_ups_s=None
):
    """Simulate a job that logs `template` every `interval` steps.

    Waits have the mean `wait_s`. They are exponential, or one stall per five steps if `periodic` is set.
    `warm_ups_s` maps a step to an additional wait, which the expected share excludes. Step 0 has 30 s by default.
    """
    rng = random.Random(0)
    warm_ups_s = {0: 30} | (warm_ups_s or {})
    waits_s = []
    lines = []
    elapsed_s = 0
    for step in range(epoch_count * STEPS_PER_EPOCH):
        epoch, index = divmod(step, STEPS_PER_EPOCH)
        stall_s = 5 * wait_s if index % 5 == 2 else 0
        step_wait_s = stall_s if periodic else wait_s * rng.expovariate(1)
        waits_s.append(step_wait_s + warm_ups_s.get(step, 0))
        compute_s = COMPUTE_S * rng.uniform(0.99, 1.01)
        elapsed_s += waits_s[-1] + compute_s
        batch = index if zero_based else index + 1
        if batch % interval:
            continue
        window_sizes = {"last": 1, "mean": interval, "epoch": index + 1, "run": step + 1}
        data_s = {name: statistics.fmean(waits_s[-size:]) for name, size in window_sizes.items()}
        step_s = {name: mean_s + compute_s for name, mean_s in data_s.items()}
        line = template.format(
            data=SimpleNamespace(**data_s, sum=data_s["mean"] * interval),
            time=SimpleNamespace(**step_s, sum=step_s["mean"] * interval),
            compute=compute_s,
            compute_per_sample=compute_s / 8,
            epoch=epoch + 1,
            batch=batch,
            step=step + 1,
            small_loss=0.25 * 0.997**step,
            large_loss=2 * 0.999**step,
            timestamp=f"2025-03-01 {format_timestamp(elapsed_s)}",
            eta=format_timestamp(3000 - elapsed_s),
        )
        lines.append(line + "\n")
    total_wait_s = sum(waits_s) - sum(warm_ups_s.values())
    return SimulatedLog("".join(lines), total_wait_s / (total_wait_s + COMPUTE_S * len(waits_s)))


INTERVAL_MEANS = " data_time {data.mean:.4f} step_time {time.mean:.4f}"
EPOCH_MEANS = " data_time {data.epoch:.4f} step_time {time.epoch:.4f}"
LAST_AND_MEAN = " Time {time.last:.3f} ({time.epoch:.3f}) Data {data.last:.3f} ({data.epoch:.3f})"
AVERAGE_METER = "Epoch: [{epoch}][{batch}/200]" + LAST_AND_MEAN
PADDLE = (
    "ppcls INFO: [Train][Epoch {epoch}/3][Iter: {batch}/200] batch_cost: {time.run:.5f}s, reader_cost: {data.run:.5f}"
)
CENTERNET = (
    "ctdet/a| train: [{epoch}][{batch}/200]|Tot: 0:01:02 |loss 1.2 "
    "|Data {data.last:.3f}s({data.epoch:.3f}s) |Net {time.epoch:.3f}s"
)
PIX2PIX = "(epoch: {epoch}, iters: {batch}, time: {compute_per_sample:.4f}, data: {data.last:.3f}) G_GAN: 1.2"
COMPUTE_ONLY = "step {step} time: {compute:.4f} data_time: {data.mean:.4f}"
SUMMED_STEP = "step {step} time: {time.sum:.3f} data_time: {data.mean:.4f}"

INFERABLE_LOGS = {
    "parentheses": simulate_log("Epoch[{epoch}]({batch}/200):" + EPOCH_MEANS, zero_based=True),
    "last-and-mean": simulate_log("Epoch[{epoch}]({batch}/200):" + LAST_AND_MEAN, zero_based=True, periodic=True),
    "unnamed-step": simulate_log("Epoch {epoch}, {batch}/200," + EPOCH_MEANS, zero_based=True),
    "short-warm-up": simulate_log(
        "epoch {epoch} step {batch}/200" + EPOCH_MEANS, warm_ups_s={0: 5}, periodic=True, epoch_count=1
    ),
    "paddleclas-cumulative": simulate_log(PADDLE, zero_based=True),
    "paddleclas-interval": simulate_log(PADDLE.replace(".run", ".mean"), zero_based=True),
    "epoch-only": simulate_log("[{epoch}/3]" + INTERVAL_MEANS),
    "named-epoch-only": simulate_log("Epoch:[{epoch}/3]" + INTERVAL_MEANS),
    "single-epoch-only": simulate_log("[{epoch}/3]" + INTERVAL_MEANS, epoch_count=1),
    "sum-from-slope": simulate_log(SUMMED_STEP),
    "sum-from-timestamps": simulate_log("{timestamp} " + SUMMED_STEP),
    "two-sums": simulate_log("{timestamp} " + SUMMED_STEP.replace("data.mean", "data.sum")),
    "wait-excluded": simulate_log("{timestamp} " + COMPUTE_ONLY, wait_s=0.1),
    "periodic-wait-excluded": simulate_log("{timestamp} " + COMPUTE_ONLY, periodic=True),
    "wait-included": simulate_log("{timestamp} step {step} time: {time.mean:.3f} data: {data.mean:.3f}"),
    "eta": simulate_log("eta {eta} step {step}" + INTERVAL_MEANS),
    "centernet": simulate_log(CENTERNET, zero_based=True, periodic=True),
    "resume": simulate_log(AVERAGE_METER, zero_based=True, epoch_count=4, warm_ups_s={400: 60}),
    "resume-custom-format": simulate_log("epoch {epoch} step {step}" + INTERVAL_MEANS, warm_ups_s={400: 60}),
}


@pytest.mark.parametrize("log", INFERABLE_LOGS.values(), ids=INFERABLE_LOGS)
def test_share_inferred(diagnose_content, log):
    diagnosis = diagnose_content(log.text)
    assert diagnosis.lost_share == pytest.approx(log.expected_share, abs=SHARE_TOLERANCE), diagnosis.reason
    assert diagnosis.step_s == pytest.approx(COMPUTE_S / (1 - log.expected_share), rel=0.03)
    assert diagnosis.ranks_printed == 1


@pytest.mark.parametrize(
    ("suggested_option", "log", "overrides"),
    [
        ("NAME+data", simulate_log(COMPUTE_ONLY, wait_s=0.1), FieldNames(step="time+data")),
        ("NAME/10", simulate_log("{timestamp} " + SUMMED_STEP, periodic=True), FieldNames(step="time/10")),
        ("time*B+data", simulate_log(PIX2PIX, interval=1), FieldNames(step="time*8+data")),
        (
            "--data-field",
            simulate_log("step {step} time: {compute:.3f} data: {data.mean:.3f}", wait_s=0.6),
            FieldNames(data="data"),
        ),
    ],
)
def test_suggested_option_resolves_ambiguity(diagnose_content, suggested_option, log, overrides):
    diagnosis = diagnose_content(log.text)
    assert diagnosis.verdict == Verdict.INCONCLUSIVE
    assert suggested_option in diagnosis.reason
    assert diagnose_content(log.text, overrides).lost_share == pytest.approx(log.expected_share, abs=SHARE_TOLERANCE)


TEMPLATES_BY_ERROR = {
    FieldError.STEP_IS_MONOTONIC: "step {step} time: {step}.5 data_time: {data.mean:.3f}",
    FieldError.STEP_EQUALS_DATA: "step {step} time: {time.mean:.3f} data_time: {time.mean:.3f}",
    FieldError.POSSIBLE_LOSS_IS_UNCORRELATED: "step {step} data: {small_loss:.4f} pde: 0.1 time: {compute:.3f}",
    FieldError.POSSIBLE_LOSS_EXCEEDS_STEP: "{timestamp} step {step} data: {large_loss:.4f} time: {time.mean:.3f}",
    FieldError.DATA_EXCEEDS_TIMESTAMPS: "{timestamp} step {step} data_time: {large_loss:.4f} time: {time.mean:.3f}",
}


@pytest.mark.parametrize("error", TEMPLATES_BY_ERROR)
def test_field_error_inconclusive(diagnose_content, error):
    diagnosis = diagnose_content(simulate_log(TEMPLATES_BY_ERROR[error]).text)
    assert diagnosis.verdict == Verdict.INCONCLUSIVE
    assert diagnosis.lost_share is None
    assert diagnosis.reason == messages.describe_interpretation(FieldInterpretation(error=error))


@pytest.mark.parametrize(
    "log",
    [
        simulate_log("[{epoch}/3]" + EPOCH_MEANS, zero_based=True),
        simulate_log("epoch {epoch}" + LAST_AND_MEAN, zero_based=True, periodic=True),
    ],
)
def test_unnumbered_running_means_inconclusive(diagnose_content, log):
    diagnosis = diagnose_content(log.text)
    assert diagnosis.verdict == Verdict.INCONCLUSIVE
    assert diagnosis.lost_share is None
    assert diagnosis.reason == messages.UNNUMBERED_RUNNING_MEANS


def test_single_steps_without_wait_inconclusive(read_content, diagnose_content):
    log = simulate_log("step {step} data {data.last:.3f} ({data.run:.3f}) time {time.last:.3f}", periodic=True)
    assert read_content(log.text).has_single_steps
    diagnosis = diagnose_content(log.text)
    assert diagnosis.verdict == Verdict.INCONCLUSIVE
    assert diagnosis.lost_share is None


def test_single_outlier_inconclusive(diagnose_content):
    diagnosis = diagnose_content(simulate_log("step {step}" + INTERVAL_MEANS, wait_s=0.01, warm_ups_s={300: 60}).text)
    assert diagnosis.verdict == Verdict.INCONCLUSIVE
    assert diagnosis.lost_share is None
    assert "60.1 s" in diagnosis.reason


def test_resume_message_excludes_warm_up(diagnose_content):
    log = simulate_log("step {step}" + INTERVAL_MEANS, warm_ups_s={300: 60})
    text = log.text.replace("step 310 ", "Resuming from last.pt\nstep 310 ")
    assert diagnose_content(text).lost_share == pytest.approx(log.expected_share, abs=SHARE_TOLERANCE)


def test_recurring_epoch_start_included(diagnose_content):
    log = simulate_log(AVERAGE_METER, zero_based=True, warm_ups_s={200: 30, 400: 30})
    diagnosis = diagnose_content(log.text)
    assert diagnosis.lost_share > log.expected_share + 0.08
    assert diagnosis.epoch_start_s == pytest.approx(30, abs=1)


def test_varying_short_epochs_not_resumes(read_content):
    template = "Epoch [{epoch}][{step}/12] eta: 0:01:02, time: {step_s}, data_time: 0.05\n"
    lines = []
    for epoch in range(1, 20):
        lines.append(template.format(epoch=epoch, step=10, step_s=1 + epoch % 3 / 9))
        if epoch % 4 == 0:
            lines.append(template.format(epoch=epoch, step=12, step_s=0.1))
    record = read_content("".join(lines))
    assert record.format == "mmcv"
    assert record.restart_count == 0


@pytest.mark.parametrize(("epoch_start_s", "expected_restart_count"), [(1.5, 0), (15, 1)])
def test_resume_minimum_warm_up(read_content, epoch_start_s, expected_restart_count):
    warm_ups_s = {200: 0.2, 400: epoch_start_s, 600: 0.2}
    log = simulate_log(AVERAGE_METER, zero_based=True, epoch_count=4, wait_s=0.001, warm_ups_s=warm_ups_s)
    assert read_content(log.text).restart_count == expected_restart_count


def test_repeated_step_numbers_are_ranks(diagnose_content):
    lines = []
    for step in range(70):
        wait_s = 0.1 + step % 7 / 30
        for rank_wait_s in (wait_s * 0.1, wait_s):
            lines.append(f"[{step}/70] data_time {rank_wait_s:.3f} step_time {wait_s + COMPUTE_S:.3f}\n")
    diagnosis = diagnose_content("".join(lines))
    assert diagnosis.ranks_printed == 2
    assert diagnosis.lost_share == pytest.approx(0.4, abs=0.005)
