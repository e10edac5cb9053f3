"""One simulated job, logged in each supported format, yields its true data share and step time."""

# ruff: noqa: E501 (log templates are easier to read on one line)

import json
import statistics
from dataclasses import dataclass

import pytest

from dldoctor.results import Verdict
from dldoctor.sources.logs import FieldNames, messages

STEPS_PER_EPOCH = 200
EPOCH_COUNT = 3
WARM_UP_S = 30.0
COMPUTE_S = 0.3
# Every fifth step stalls for 1 s, so the mean wait is 0.2 s.
EXPECTED_STEP_S = 0.5
EXPECTED_SHARE = 0.4


@dataclass
class JobState:
    """The state of the simulated job after a step."""

    waits_s: list[float]
    epoch: int
    index: int
    """Zero-based, within the epoch."""
    step: int
    """One-based, across epochs."""

    @property
    def batch(self):
        return self.index + 1

    def compute_mean_wait(self, step_count):
        return statistics.fmean(self.waits_s[-step_count:])

    def format_line(self, template, step_count, scale=1, extra_wait_s=0):
        """Fill `template` with the means of the last `step_count` steps plus `extra_wait_s`, multiplied by `scale`."""
        wait_s = self.compute_mean_wait(step_count) + extra_wait_s
        return template.format(
            time=(wait_s + COMPUTE_S) * scale,
            data=wait_s * scale,
            compute=COMPUTE_S * scale,
            epoch=self.epoch,
            index=self.index,
            batch=self.batch,
            step=self.step,
            global_index=self.step - 1,
        )


def simulate_log(format_line, interval=10, zero_based=False, resume_step=0):
    """Return a log with the line `format_line(state)` every `interval` steps, counted from `resume_step`."""
    waits_s = []
    lines = []
    for epoch in range(EPOCH_COUNT):
        for index in range(STEPS_PER_EPOCH):
            wait_s = 1.0 if index % 5 == 2 else 0.0
            waits_s.append(wait_s if waits_s else WARM_UP_S)
            state = JobState(waits_s, epoch, index, step=resume_step + len(waits_s))
            counter = state.index if zero_based else state.step
            if counter % interval == 0:
                lines.append(format_line(state))
    return "\n".join(lines) + "\n"


def simulate_interval_means(template, scale=1):
    return simulate_log(lambda state: state.format_line(template, 10, scale))


def simulate_epoch_means(template, scale=1):
    return simulate_log(lambda state: state.format_line(template, state.batch, scale), zero_based=True)


def simulate_run_means(template):
    return simulate_log(lambda state: state.format_line(template, state.step), zero_based=True)


def simulate_last_20_means(template):
    return simulate_log(lambda state: state.format_line(template, min(state.batch, 20)), zero_based=True)


def simulate_maskrcnn(resume_step):
    template = "trainer INFO: eta: 1:02:03  iter: {step}  time: 0.3000 ({time:.4f})  data: 0.0000 ({data:.4f})"
    return simulate_log(
        lambda state: state.format_line(template, len(state.waits_s)), interval=20, resume_step=resume_step
    )


def simulate_mmcv(template):
    """Simulate mmcv, whose first line of an epoch includes a 2 s sleep in its mean over 10 steps."""
    return simulate_log(lambda state: state.format_line(template, 10, extra_wait_s=0.2 if state.batch == 10 else 0))


def simulate_mmseg(template, validation_line):
    """Simulate MMSegmentation, whose line after a 90 s validation pass includes it in the data time."""

    def format_line(state):
        line = state.format_line(template, 10, extra_wait_s=9 if state.batch == 10 else 0)
        return f"{line}\n{validation_line}" if state.batch == STEPS_PER_EPOCH else line

    return simulate_log(format_line)


def simulate_lerobot(time_fields):
    def format_line(state):
        step = state.step if state.step < 300 else f"{round(state.step / 300)}K"
        return state.format_line(f"INFO ot_train.py:9 step:{step} smpl:2K ep:3 epch:0.04 lr:1.0e-05 {time_fields}", 10)

    return simulate_log(format_line)


def simulate_slowfast(logged_index):
    """Simulate PySlowFast, logging the single step at `logged_index` of every ten."""

    def format_line(state):
        if state.index % 10 != logged_index:
            return ""
        minutes, seconds = divmod(round(sum(state.waits_s) + state.step * COMPUTE_S), 60)
        stats = {
            "_type": "train_iter",
            "dt": state.waits_s[-1] + COMPUTE_S,
            "dt_data": state.waits_s[-1],
            "epoch": f"{state.epoch}/3",
            "iter": f"{state.batch}/200",
        }
        return f"[06/18 21:{minutes:02}:{seconds:02}][INFO] json_stats: {json.dumps(stats)}"

    return simulate_log(format_line, interval=1)


def format_detectron2_line(state):
    run_mean_s = statistics.fmean(state.waits_s[2:]) + COMPUTE_S
    return (
        f"d2.utils.events INFO:  eta: 0:01:02  iter: {state.step - 1}  total_loss: 1.5  time: {run_mean_s:.4f}  "
        f"last_time: 0.3000  data_time: {state.compute_mean_wait(20):.4f}  last_data_time: 0.0000  lr: 0.01"
    )


def format_openclip_line(state):
    prefix = f"Train Epoch: {state.epoch} [{state.batch * 64:6}/12800 (1%)] "
    return prefix + state.format_line("Data (t): {data:.3f} Batch (t): {time:.3f}, 99.1/s", min(state.batch, 10))


METRIC_LOGGER = (
    "[{index:3}/200]  eta: 0:01:02  lr: 0.01  loss: 1.0 (1.1)  time: {time:.4f}  data: {data:.4f}  max mem: 9"
)
MEGATRON = " iteration {step:7}/   9000 | elapsed time per iteration (ms): {time:.1f} | lm loss: 1.2E+01 |\n"
KNOWN_FORMAT_LOGS = [
    ("MetricLogger", simulate_last_20_means("Epoch: [{epoch}]  " + METRIC_LOGGER)),
    ("MetricLogger", simulate_last_20_means("Training  " + METRIC_LOGGER)),
    ("MetricLogger", simulate_last_20_means("Epoch: [{epoch}]  [{index}/200]  eta: 0:01:02  time: {time:.4f} (0.3000 -- 1.3000)  data: {data:.4f} (0.0000 -- 1.0000)")),
    ("DINOv2 JSON", simulate_log(lambda state: state.format_line('{{"iteration": {global_index}, "iter_time": {time}, "data_time": {data}}}', 20), zero_based=True)),
    ("AverageMeter", simulate_epoch_means("Epoch: [{epoch}][{index}/200]\tTime 0.300 ({time:.3f})\tData 0.000 ({data:.3f})")),
    ("AverageMeter", simulate_epoch_means("Epoch: [{epoch}][{batch:4}/200]\tTime  0.300 ({time:6.3f})\tData  0.000 ({data:6.3f})")),
    ("AverageMeter", simulate_run_means("Epoch: [{epoch}][{index}/200]\tTime 0.300 ({time:.3f})\tData 0.000 ({data:.3f})")),
    ("timm", simulate_epoch_means("Train: {epoch} [{index:4}/200 (  4%)]  Time: 0.300s,  853.33/s  ({time:.3f}s,   99.10/s)  LR: 1.0e-06  Data: 0.000 ({data:.3f})")),
    ("mmcv", simulate_mmcv("mmdet - INFO - Epoch [{epoch}][{batch}/200]\tlr: 1e-3, eta: 0:02:34, time: {time:.3f}, data_time: {data:.3f}")),
    ("mmcv JSON", simulate_mmcv('{{"mode": "train", "epoch": {epoch}, "iter": {batch}, "lr": 0.1, "data_time": {data}, "time": {time}}}')),
    ("mmcv (by iteration)", simulate_interval_means("Iter [{step}/600]\tlr: 1e-3, eta: 0:02:34, time: {time:.3f}, data_time: {data:.3f}")),
    ("mmcv (by iteration)", simulate_mmseg("Iter [{step}/600]\teta: 0:02:34, time: {time:.3f}, data_time: {data:.3f}", "Iter(val) [250]\taAcc: 0.9")),
    ("mmcv JSON", simulate_mmseg('{{"mode": "train", "iter": {step}, "data_time": {data}, "time": {time}}}', '{"mode": "val", "aAcc": 0.9}')),
    ("mmengine", simulate_interval_means("Epoch(train)  [{epoch}][{batch:3}/200]  lr: 1e-3  eta: 0:02:34  time: {time:.4f}  data_time: {data:.4f}")),
    ("mmengine (by iteration)", simulate_interval_means("Iter(train) [{step:4}/600]  lr: 1e-3  time: {time:.4f}  data_time: {data:.4f}")),
    ("mmengine scalars.json", simulate_interval_means('{{"lr": 0.1, "data_time": {data}, "time": {time}, "epoch": {epoch}, "step": {step}}}\n{{"accuracy/top1": 7.0, "data_time": 0.9, "time": 1.0, "step": {epoch}}}')),
    ("detectron2", simulate_log(format_detectron2_line, interval=20)),
    ("maskrcnn-benchmark", simulate_maskrcnn(0)),
    ("maskrcnn-benchmark", simulate_maskrcnn(89_996)),
    ("OpenCLIP", simulate_log(format_openclip_line, zero_based=True)),
    ("PaddleClas", simulate_interval_means("ppcls INFO: [Train][Epoch {epoch}/3][Iter: {batch}/200]lr(Cosine): 0.1, batch_cost: {time:.5f}s, reader_cost: {data:.5f}, ips: 9.1 samples/s\nppcls INFO: [Eval][Epoch {epoch}][Iter: 0/16]batch_cost: 3.2s, reader_cost: 3.1")),
    ("PaddleOCR", simulate_interval_means("ppocr INFO: epoch: [{epoch}/3], global_step: {step}, avg_reader_cost: {data:.5f} s, avg_batch_cost: {time:.5f} s")),
    ("PaddleSeg", simulate_interval_means("[TRAIN] epoch={epoch}, iter={step}/600, batch_cost={time:.4f}, reader_cost={data:.4f}")),
    ("PaddleDetection", simulate_interval_means("ppdet.engine INFO: Epoch: [{epoch}] [{batch:3}/200] batch_cost: {time:.4f} data_cost: {data:.4f}")),
    ("BasicSR", simulate_log(lambda state: state.format_line("[epoch: {epoch}, iter: {step:8,}, lr:(1e-3,)] [eta: 1:02:03, time (data): {time:.3f} ({data:.3f})]", (state.step - 1) % 201 + 1), interval=100)),
    ("YOLOX", simulate_interval_means("epoch: {epoch}/3, iter: {batch}/200, mem: 5Mb, iter_time: {time:.3f}s, data_time: {data:.3f}s")),
    ("Megatron-LM", simulate_interval_means(MEGATRON + "time (ms) | forward-compute: 100.00 | batch-generator: {data:.2f}", scale=1e3)),
    ("Megatron-LM", simulate_interval_means(MEGATRON + "(min, max) time across ranks (ms):\n    forward-compute ....: (90.00, 99.00)\n    batch-generator ................................: (1.00, {data:.2f})", scale=1e3)),
    ("Megatron-LM", simulate_interval_means(MEGATRON + "time (ms) | forward: 100.00 | batch generator: {data:.2f}", scale=1e3)),
    ("LeRobot", simulate_lerobot("updt_s:{compute:.3f} data_s:{data:.3f}")),
    ("LeRobot", simulate_lerobot("data_s:{data:.3f} prep_s:0.100 updt_s:0.200 step_s:{time:.3f} smp/s:9")),
    ("V-JEPA 2", simulate_epoch_means("[INFO ][log_stats] [{epoch}, {index:5}] loss: 0.5 masks: [16: 1.0] [lr: 1e-04] [iter: {time:.1f} ms] [gpu: 290.0 ms] [data: {data:.1f} ms]", scale=1e3)),
    ("V-JEPA 2 CSV", "epoch,itr,loss,iter-time(ms),gpu-time(ms),dataload-time(ms)\n" + simulate_log(lambda state: state.format_line("{epoch},{index},0.5,{time:.0f},290,{data:.0f}", 1, scale=1e3), interval=1)),
]  # fmt: skip
CUSTOM_CSV_LOGS = [
    "Step,run-1 - train/data_time,run-1 - train/data_time__MAX,run-1 - train/step_time\n" + simulate_interval_means("{step},{data},9,{time}"),
    "step,time_metrics/end_to_end(s),time_metrics/data_loading(s),time_metrics/data_loading(%)\n" + simulate_interval_means("{step},{time},{data},40"),
]  # fmt: skip
CUSTOM_TEXT_LOGS = [
    simulate_interval_means("step {step} | loss 1.2 | data time {data:.3f} | time {time:.3f}"),
    simulate_interval_means("Epoch [{epoch}/3] Step [{batch}/200] Data Time: {data:.3f}s | Batch Time: {time:.3f}s"),
    simulate_interval_means("step {step} step: {time:.0f}ms load: {data:.0f}ms", scale=1e3),
    simulate_interval_means("it={step} data_ms={data:.0f} compute_ms={compute:.0f}", scale=1e3),
    simulate_interval_means("{{'epoch': {epoch}, 'train/data_time': {data}, 'val/data_time': 9.0, 'train/step_time': {time}}}"),
    simulate_interval_means("Epoch {epoch}: 50%|#####     | {batch}/200 [00:12<00:15, 2.0it/s, data_time={data:.3f}, batch_time={time:.3f}]"),
    simulate_epoch_means("Train: [{epoch}][{batch}/200]\tBT 0.300 ({time:.3f})\tDT 0.000 ({data:.3f})"),
    simulate_epoch_means("Train: {epoch}/3 [{index:4}/200 ( 15%)]  Data time: 0.00({data:.3f})  Batch time: 0.30({time:.3f})"),
    simulate_epoch_means("epoch {epoch} step {index}/200 data_time {data:.3f} step_time {time:.3f}"),
    simulate_log(lambda state: state.format_line("step {step} data_time {data:.3f} step_time {time:.3f}", state.step)),
    simulate_interval_means("step {step} | compute time {compute:.3f} | data time {data:.3f}"),
    simulate_interval_means("step {step} data_time {data:.3f} step_time {time:.3f}") + "all: data_time 120.0 step_time 300.0\n",
    simulate_interval_means('{{"step": {step}.0, "time": {time}, "data_time": {data}}}'),
    simulate_epoch_means("Epoch: [{epoch}][{index}] Data 0.000 ({data:.3f}) Batch 0.300 ({time:.3f})"),
]  # fmt: skip


def assert_matches_job(diagnosis):
    assert diagnosis.data_wait_share == pytest.approx(EXPECTED_SHARE, abs=0.005)
    assert diagnosis.step_s == pytest.approx(EXPECTED_STEP_S, abs=0.005)


def assert_inconclusive(diagnosis):
    assert diagnosis.verdict == Verdict.INCONCLUSIVE
    assert diagnosis.data_wait_share is None


@pytest.mark.parametrize(("format_name", "text"), KNOWN_FORMAT_LOGS, ids=[name for name, _ in KNOWN_FORMAT_LOGS])
def test_known_format(diagnose_content, format_name, text):
    diagnosis = diagnose_content(text)
    assert diagnosis.format == format_name
    assert_matches_job(diagnosis)


@pytest.mark.parametrize("text", CUSTOM_CSV_LOGS, ids=range(len(CUSTOM_CSV_LOGS)))
def test_custom_csv_format(diagnose_content, text):
    diagnosis = diagnose_content(text)
    assert diagnosis.format.startswith("CSV columns (")
    assert_matches_job(diagnosis)


@pytest.mark.parametrize("text", CUSTOM_TEXT_LOGS, ids=range(len(CUSTOM_TEXT_LOGS)))
def test_custom_text_format(diagnose_content, text):
    diagnosis = diagnose_content(text)
    assert diagnosis.format.startswith("home-grown lines (")
    assert_matches_job(diagnosis)


def test_maskrcnn_resume_resets_mean(diagnose_content):
    text = simulate_maskrcnn(0) + "trainer INFO: Start training\n" + simulate_maskrcnn(596)
    assert_matches_job(diagnose_content(text))


def test_detectron2_medians_lower_bound(diagnose_content):
    def format_line(state):
        wait_s = statistics.median(state.waits_s[-20:])
        return json.dumps(
            {"data_time": wait_s, "eta_seconds": 9.0, "iteration": state.step - 1, "time": wait_s + COMPUTE_S}
        )

    diagnosis = diagnose_content(simulate_log(format_line, interval=20))
    assert diagnosis.format == "detectron2 metrics.json"
    assert diagnosis.lower_bound
    assert diagnosis.data_wait_share == 0
    assert diagnosis.verdict == Verdict.INCONCLUSIVE


def test_average_meter_resume_warm_up(diagnose_content):
    first_run = "=> creating model\n" + simulate_epoch_means(
        "Epoch: [{epoch}][{index}/200] Time 0.3 ({time:.3f}) Data 0.0 ({data:.3f})"
    )
    second_run = first_run.replace("Epoch: [", "Epoch: [1")
    assert_matches_job(diagnose_content(first_run + second_run))


def test_slowfast_unlogged_stalls_inconclusive(read_content, diagnose_content):
    text = simulate_slowfast(logged_index=9)
    assert read_content(text).timestamp_step_s == pytest.approx(EXPECTED_STEP_S)
    diagnosis = diagnose_content(text)
    assert diagnosis.verdict == Verdict.INCONCLUSIVE
    assert "500 ms" in diagnosis.reason


def test_slowfast_logged_stalls_use_timestamps(diagnose_content):
    assert diagnose_content(simulate_slowfast(logged_index=7)).data_wait_share == pytest.approx(
        EXPECTED_SHARE, abs=0.01
    )


@pytest.mark.parametrize(
    ("fields", "expected_verdict"),
    [
        ('"cur_epoch": "1/9", "cur_iter": "{}", "dt"', Verdict.COMPUTE_BOUND),
        ('"iter": "{}/99", "dt_diff"', Verdict.COMPUTE_BOUND),
        ('"dt"', Verdict.INCONCLUSIVE),  # The timestamp check requires a step number.
    ],
)
def test_slowfast_field_variants(diagnose_content, fields, expected_verdict):
    template = '[06/18 21:00:{:02}][INFO] {{"_type": "train_iter", ' + fields + ': 0.5, "dt_data": 0.01}}\n'
    diagnosis = diagnose_content("".join(template.format(step // 2, step) for step in range(10, 100, 10)))
    assert diagnosis.format == "PySlowFast"
    assert diagnosis.verdict == expected_verdict
    assert diagnosis.step_s == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("minutes", "expected_verdict"),
    [((1, 2, 3, 4, 30, 31), Verdict.COMPUTE_BOUND), ((2, 4, 6, 8, 10, 12), Verdict.INCONCLUSIVE)],
    ids=["one-interval", "every-interval"],
)
def test_basicsr_unlogged_time(diagnose_content, minutes, expected_verdict):
    template = "2024-06-18 21:{:02}:00,123 INFO: [epoch: 0, iter: {}00] [time (data): 0.600 (0.002)]\n"
    text = "".join(template.format(minute, line_number) for line_number, minute in enumerate(minutes, 1))
    assert diagnose_content(text).verdict == expected_verdict


def test_paddle_video_summary_ignored(diagnose_content):
    template = "epoch:[  1/1  ] train step:{:<4} loss: 4.6 batch_cost: 0.50000 sec, reader_cost: 0.20000 sec,\n"
    summary = "END epoch:1 train avg_batch_cost: 9.0 sec, avg_reader_cost: 8.9 sec\n"
    diagnosis = diagnose_content("".join(map(template.format, range(0, 100, 20))) + summary)
    assert diagnosis.format == "PaddleVideo"
    assert diagnosis.data_wait_share == pytest.approx(EXPECTED_SHARE)


def test_paddle_ocr_partial_interval_rescaled(diagnose_content):
    lines = []
    previous_step = 0
    for step in range(1, 151):
        if step % 10 == 0 or step % 25 == 0:
            interval_share = (step - previous_step) / 10
            previous_step = step
            lines.append(
                f"ppocr INFO: epoch: [{(step - 1) // 25 + 1}/6], global_step: {step}, "
                f"avg_reader_cost: {0.2 * interval_share:.5f} s, avg_batch_cost: {0.5 * interval_share:.5f} s\n"
            )
    assert diagnose_content("".join(lines)).step_s == pytest.approx(EXPECTED_STEP_S)


@pytest.mark.parametrize(
    "table",
    [
        "| run_training_batch \t| 0.25 \t| 100 \t| 25.0 \t| 40 \t|\n"
        "| [_TrainingEpochLoop].train_dataloader_next | 0.2 | 100 | 20.0 | 32 |\n"
        "| [Strategy]SingleDeviceStrategy.batch_to_device | 0.05 | 120 | 6.0 | 9 |\n"
        "| [LightningModule]Net.transfer_batch_to_device | 0.04 | 120 | 4.8 | 8 |\n",
        "get_train_batch \t|  0.2 \t|100 \t|  20.0 \t| 32 \t|\nrun_training_batch \t|  0.3 \t|100 \t|  30.0 \t| 48 \t|\n",
        "get_train_batch | 0.2 | 100 | 20.0 | 32 |\nrun_training_batch | 0.25 | 100 | 25.0 | 40 |\n"
        "training_batch_to_device | 0.05 | 100 | 5.0 | 8 |\nevaluation_batch_to_device | 0.4 | 20 | 8.0 | 9 |\n",
        "get_train_batch |  0.2 |  20.0\nmodel_forward |  0.1 |  10.0\nmodel_backward |  0.2 |  20.0\n",
    ],
    ids=["current", "1.x", "1.5", "0.x"],
)
@pytest.mark.parametrize("prefix", ["", "(epoch: 1, iters: 100, time: 0.1, data: 0.2)\n"], ids=["alone", "pix2pix"])
def test_lightning_step_includes_wait(diagnose_content, table, prefix):
    diagnosis = diagnose_content(prefix + "Profiler Report\n" + table)
    assert diagnosis.steps == 100
    assert diagnosis.data_wait_share == pytest.approx(EXPECTED_SHARE)


def test_field_overrides(diagnose_content):
    text = simulate_interval_means("n {step} t(all)={time:.3f} stall={data:.3f}")
    assert "--data-field" in diagnose_content(text).reason
    overrides = FieldNames(step="t(all)", data="Stall")
    assert diagnose_content(text, overrides).data_wait_share == pytest.approx(EXPECTED_SHARE)


def test_data_time_exceeding_step_added(diagnose_content):
    assert diagnose_content("step_time=0.1 data_time=0.3\n" * 9).data_wait_share == pytest.approx(0.75)


# Maps a name or option that the reason must contain to a log.
LOGS_WITHOUT_DATA_TIME = {
    "--timing-log-level": simulate_interval_means(MEGATRON, scale=1e3),
    "torchtitan": "step: 10  loss: 7.1  tps: 5,000  tflops: 280.1  mfu: 28.3%\n",
    "Hugging Face": "{'loss': 0.5, 'learning_rate': 1e-05, 'epoch': 0.1}\n",
    "progress bar": "\r 45%|####  | 45/100 [00:12<00:15,  3.60it/s]",
    "AdvancedProfiler": "Profile stats for: [_TrainingEpochLoop].train_dataloader_next\n 9 function calls\n",
    "--accum-freq": "accum_freq: 4\n" + simulate_log(format_openclip_line, zero_based=True),
    "LAVIS": simulate_last_20_means("Train: data epoch: [{epoch}]  " + METRIC_LOGGER),
    "mmcv 1.1.6": "MMCV: 1.1.2\n" + simulate_interval_means("Iter [{step}/600] eta: 0:02:34, time: 0.5, data_time: 0.001"),
    "DeepSpeed": simulate_interval_means(MEGATRON + "time (ms) | forward: 0.00 | backward: 0.00 | batch generator: 0.00", scale=1e3),
    "train_dataloader_next": "| run_training_epoch | 5.1 | 10 | 51.0 | 90 |\n| run_training_batch | 0.3 | 100 | 30.0 | 53 |\n",
}  # fmt: skip


@pytest.mark.parametrize("expected_name", LOGS_WITHOUT_DATA_TIME)
def test_missing_data_time_reason(diagnose_content, expected_name):
    diagnosis = diagnose_content(LOGS_WITHOUT_DATA_TIME[expected_name])
    assert_inconclusive(diagnosis)
    assert expected_name in diagnosis.reason


@pytest.mark.parametrize(
    "text",
    [
        simulate_epoch_means("[{epoch}, {index:5}] loss: 0.5 [gpu: 300.0 ms][wall: {time:.1f} ms]", scale=1e3),
        "epoch,itr,gpu-time(ms),wall-time(ms)\n" + simulate_interval_means("{epoch},{index},300,{time:.0f}", scale=1e3),
    ],
    ids=["text", "csv"],
)
def test_vjepa_1_inconclusive(read_content, diagnose_content, text):
    assert not read_content(text).has_data_time
    assert_inconclusive(diagnose_content(text))


@pytest.mark.parametrize(
    ("text", "expected_line_count"),
    [
        (simulate_last_20_means("Test:  [{index}/200]  eta: 0:01:02  loss: 1.0 (1.1)  time: {time:.4f}  data: {data:.4f}"), 60),
        ('{"_type": "train_epoch", "dt": 0.5, "dt_data": 0.5, "epoch": "1/9"}\n' * 9, 9),
        (simulate_interval_means("Inference done {step}/900. Dataloading: {data:.4f} s/iter. Total: {time:.4f} s/iter."), 60),
    ],
    ids=["test", "epoch-summaries", "inference"],
)  # fmt: skip
def test_validation_only_inconclusive(read_content, diagnose_content, text, expected_line_count):
    assert read_content(text).validation_line_count == expected_line_count
    assert_inconclusive(diagnose_content(text))


@pytest.mark.parametrize("field", ["data: 40.0%", "data: 12.5 MB/s", "data: 1.5GB", "cpu load: 3.5"])
def test_non_time_field_rejected(diagnose_content, field):
    diagnosis = diagnose_content(simulate_interval_means("step {step} | time: {time:.3f}s | " + field))
    assert_inconclusive(diagnosis)
    assert diagnosis.reason == messages.NO_TIMING_LINES


def test_only_first_steps_inconclusive(diagnose_content):
    diagnosis = diagnose_content(
        "".join(f"Epoch: [{epoch}][0/40]\tTime 2.3 (2.3)\tData 2.0 (2.0)\n" for epoch in range(9))
    )
    assert_inconclusive(diagnosis)
    assert diagnosis.reason == messages.ONLY_FIRST_STEPS


def test_warm_up_only_inconclusive(read_content, diagnose_content):
    text = "Epoch: [0][0/200]\tTime 30.300 (30.300)\tData 30.000 (30.000)\n"
    assert read_content(text).warm_up_line_count == 1
    assert_inconclusive(diagnose_content(text))


def test_zero_step_times_inconclusive(read_content, diagnose_content):
    text = simulate_interval_means("Epoch: [0]  [{step}/900]  eta: 0:00:00  time: 0.0000  data: 0.0000")
    assert {window.step_s for window in read_content(text).windows} == {0}
    assert_inconclusive(diagnose_content(text))
