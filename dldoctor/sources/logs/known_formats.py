"""The table of supported log formats. If two formats match equally many lines, the earlier one is selected."""

from msgspec.structs import replace

from dldoctor.sources.logs.format_spec import (
    EPOCH_MEAN,
    INTERVAL_MEAN,
    LAST_STEP,
    MEDIAN,
    NUMBER,
    RUN_MEAN,
    SEPARATOR,
    SINCE_PREVIOUS_LINE,
    VALUE,
    CounterKind,
    Format,
    HeaderCheck,
    Statistic,
    TimeFields,
    build_counter_pattern,
    build_field_pattern,
    build_mean_pattern,
    build_word_pattern,
)

_STEP = r" {0,12}(?P<step>\d{1,12})"
_STEP_AND_TOTAL = _STEP + r" ?/ {0,12}(?P<total>\d{1,12})"
_EPOCH = r" {0,9}(?P<epoch>\d{1,9})(?:/\d{1,9})?"
_TIME_OF_DAY = r"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)"
_BRACKETED_TIMESTAMP = rf"/\d\d {_TIME_OF_DAY}\]"
_NOT_FOLLOWED_BY_MEAN = r"(?![\d.]| ?\([\d. ]{1,30}\))"
_LAST_20_MEAN = Statistic("means of the last 20 steps", 20)
_CROSS_EPOCH_INTERVAL_MEAN = Statistic("means over the logging interval", SINCE_PREVIOUS_LINE, resets_each_epoch=False)

_METRIC_LOGGER = Format(
    name="MetricLogger",
    statistic=_LAST_20_MEAN,
    step_time=build_field_pattern("time") + _NOT_FOLLOWED_BY_MEAN,
    data_time=build_field_pattern("data") + _NOT_FOLLOWED_BY_MEAN,
    step_number=rf"\[{_STEP_AND_TOTAL}\]\s{{1,4}}eta",
    training_markers=("lr:", r"epoch|train(?:ing)?:? {1,4}\[", "loss"),
    restart_marker=r"start training(?= for \d|\n)",
    unusable_check=HeaderCheck("train: data epoch", "LAVIS and its forks fetch each batch outside the data timer"),
)
_MMCV = Format(
    name="mmcv",
    statistic=INTERVAL_MEAN,
    step_time=build_field_pattern("time"),
    data_time=build_field_pattern("data_time"),
    step_number=rf"epoch \[{_EPOCH}\]\[{_STEP_AND_TOTAL}\]",
    signature=r"eta: [^\n]{0,30}, time: ",
    restart_marker="start running, host",
    epoch_sleep_s=2,
)
_MMENGINE = Format(
    name="mmengine",
    statistic=Statistic("means of the last 10 steps, or the configured window", 10, resets_each_epoch=False),
    step_time=build_field_pattern("time"),
    data_time=build_field_pattern("data_time"),
    step_number=rf"epoch\(\w{{3,5}}\) {{1,9}}(?:\[{_EPOCH}\])?\[{_STEP_AND_TOTAL}\]",
    restart_marker="checkpoints will be saved to",
)
_SLOWFAST = Format(
    name="PySlowFast",
    statistic=LAST_STEP,
    step_time=build_word_pattern("dt") + "(?:_diff)?" + SEPARATOR + VALUE,
    data_time=build_field_pattern("dt_data"),
    step_number=rf'iter"{SEPARATOR}{_STEP_AND_TOTAL}',
    timestamp=_BRACKETED_TIMESTAMP,
    training_markers=("train_iter",),
    restart_marker=r"start epoch: \d",
)
_SLEEP_CAVEAT = "This runner sleeps 2 s whenever its loader restarts, and logs the sleep as data time."
_PADDLE = Format(
    name="Paddle",
    statistic=INTERVAL_MEAN,
    step_time=build_field_pattern("batch_cost"),
    data_time=build_field_pattern("reader_cost"),
)
_PADDLE_OCR = replace(_PADDLE, name="PaddleOCR", signature="ppocr|samples: ", divides_by_interval=True)
_MEGATRON = Format(
    name="Megatron-LM",
    statistic=INTERVAL_MEAN,
    step_time=rf"elapsed time per iteration \((?P<unit>m?s)\): {VALUE}",
    data_time=rf"batch[- ]generator[ .]{{0,60}}: (?:\({NUMBER}, )?{VALUE}",
    step_unit="ms",
    data_unit="ms",
    is_data_on_later_line=True,
    step_number=rf"iteration{_STEP}/",
    epoch=None,
    restart_marker=r"\[before the start of training step\]",
    unusable_check=HeaderCheck(
        r"\| forward: 0\.00 \|", "under DeepSpeed's pipeline engine, Megatron-LM's timers all stay at 0"
    ),
)
_LEROBOT = Format(
    name="LeRobot",
    statistic=INTERVAL_MEAN,
    step_time=build_field_pattern("updt_s"),
    data_time=build_field_pattern("data_s"),
    time_fields=TimeFields.COMPUTE_AND_DATA,
    step_number=build_word_pattern("step") + r":(?P<step>\d{1,12}(?:\.\d)?[kmb]?)",
    counter_kind=CounterKind.APPROXIMATE_STEPS,
    epoch=None,
    restart_marker="start offline training",
)
_VJEPA = Format(
    name="V-JEPA 2",
    statistic=EPOCH_MEAN,
    step_time=rf"\[iter: {VALUE} ?ms\]",
    data_time=rf"\[data: {VALUE} ?ms\]",
    step_unit="ms",
    data_unit="ms",
    step_number=rf"\[(?P<epoch>\d{{1,9}}),{_STEP}(?:/ {{0,9}}\d{{1,9}})?\] ",
    counter_kind=CounterKind.ZERO_BASED_STEPS,
    restart_marker=r"initializing loader\.\.\.",
)
_VJEPA_1 = replace(
    _VJEPA,
    name="V-JEPA 1",
    step_time=rf"\[wall: {VALUE} ?ms\]",
    data_time=rf"\[gpu: {VALUE} ?ms\]",
    time_fields=TimeFields.STEP_AND_COMPUTE,
)

LINE_FORMATS = (
    replace(_METRIC_LOGGER, name="MetricLogger (GDT)", signature="batch_t/s"),
    replace(_METRIC_LOGGER, name="DINOv2", signature=r" dinov2 \w{1,30}\.py"),
    _METRIC_LOGGER,
    Format(
        name="maskrcnn-benchmark",
        statistic=RUN_MEAN,
        step_time=build_mean_pattern("time"),
        data_time=build_mean_pattern("data"),
        step_number=build_counter_pattern("iter") + r"\s",
        epoch=None,
        signature=r"eta: [^\n]{0,30}iter: ",
        restart_marker=r"start training(?=\n)",
    ),
    Format(
        name="timm",
        statistic=EPOCH_MEAN,
        step_time=rf"time: {NUMBER}s, {{1,9}}{NUMBER}/s {{1,4}}\({VALUE}s",
        data_time=build_mean_pattern("data"),
        step_number=rf"train: {_EPOCH} \[{_STEP_AND_TOTAL}",
        restart_marker="scheduled epochs: ",
    ),
    Format(
        name="AverageMeter",
        statistic=EPOCH_MEAN,
        step_time=build_mean_pattern("time"),
        data_time=build_mean_pattern("data"),
        step_number=rf"\[{_EPOCH}\] ?\[{_STEP_AND_TOTAL}\]",
        restart_marker="=> creating model",
    ),
    Format(
        name="CenterNet",
        statistic=EPOCH_MEAN,
        step_time=rf"\|net {VALUE}s",
        data_time=build_mean_pattern("data"),
        step_number=rf"\[{_EPOCH}\]\[{_STEP_AND_TOTAL}\]",
        counter_kind=CounterKind.ZERO_BASED_STEPS,
    ),
    Format(
        name="pix2pix",
        statistic=LAST_STEP,
        step_time=rf", iters: \d{{1,12}}, time: {VALUE}",
        data_time=build_field_pattern("data") + r"\)",
        step_number=build_counter_pattern("iters"),
        unusable_check=HeaderCheck(
            "",
            "pix2pix and CycleGAN log the data time per batch and the compute time per sample. "
            "Pass --step-field 'time*B+data', where B is the batch size",
        ),
    ),
    _MMCV,
    replace(
        _MMCV,
        name="mmcv (by iteration)",
        step_number=rf"iter \[{_STEP}/",
        unusable_check=HeaderCheck(
            r"mmcv: (?:0\.|1\.0\.|1\.1\.[0-5]\b)",
            "before mmcv 1.1.6 this runner fetches outside the data timer",
        ),
        validation_end_marker=r"iter\(val\)",
        caveat=_SLEEP_CAVEAT,
    ),
    replace(
        _MMCV,
        name="mmcv JSON",
        step_number=build_counter_pattern("iter"),
        signature='"mode"',
        training_markers=(f'"mode{SEPARATOR}train',),
        # Only this MMSegmentation metric identifies the iteration-based runner in JSON.
        validation_end_marker='"aacc"',
    ),
    _MMENGINE,
    replace(
        _MMENGINE,
        name="mmengine (by iteration)",
        step_number=rf"iter\(\w{{3,5}}\) {{1,9}}\[{_STEP}/",
        caveat=_SLEEP_CAVEAT,
    ),
    Format(
        name="detectron2 metrics.json",
        statistic=MEDIAN,
        step_time=build_field_pattern("time"),
        data_time=build_field_pattern("data_time"),
        step_number=build_counter_pattern("iteration"),
        counter_kind=CounterKind.ZERO_BASED_STEPS,
        signature='"eta_seconds"|"total_loss"',
        covers_all_ranks=True,
    ),
    Format(
        name="detectron2",
        statistic=Statistic(
            "data time over the last 20 steps, step time over the run", SINCE_PREVIOUS_LINE, resets_each_epoch=False
        ),
        step_statistic=RUN_MEAN,
        step_time=build_field_pattern("time"),
        data_time=build_field_pattern("data_time"),
        step_number=build_counter_pattern("iter"),
        counter_kind=CounterKind.ZERO_BASED_STEPS,
        signature=r"iter: \d{1,12}(?:/\d{1,12})?\s{1,2}total_loss|d2\.utils\.events",
        restart_marker="starting training from iteration",
        covers_all_ranks=True,
    ),
    Format(
        name="DINOv2 JSON",
        statistic=_LAST_20_MEAN,
        step_time=build_field_pattern("iter_time"),
        data_time=build_field_pattern("data_time"),
        step_number=build_counter_pattern("iteration"),
        counter_kind=CounterKind.ZERO_BASED_STEPS,
        signature=r'\{"iteration": ?\d{1,12}, ?"iter_time"|"last_layer_lr"',
    ),
    _SLOWFAST,
    # The field names on the AVA dataset.
    replace(
        _SLOWFAST, step_number=build_counter_pattern("cur_iter"), epoch=build_counter_pattern("cur_epoch", "epoch")
    ),
    replace(_SLOWFAST, step_number=None, timestamp=None, signature='"_type"'),
    replace(
        _MMENGINE,
        name="mmengine scalars.json",
        step_number=build_counter_pattern("step"),
        signature='lr"|"(?:accuracy|acc|coco)/|"miou"',
        training_markers=('lr"',),
    ),
    Format(
        name="OpenCLIP",
        statistic=INTERVAL_MEAN,
        step_time=build_field_pattern("batch (t)"),
        data_time=build_field_pattern("data (t)"),
        step_number=rf"epoch: {_EPOCH} \[{_STEP_AND_TOTAL}",
        counter_kind=CounterKind.SAMPLES,
        upper_bound_check=HeaderCheck(
            r"accum[_-]freq[:= ]{1,3}(?:[2-9]|1\d)",
            "With --accum-freq above 1, OpenCLIP's data time includes compute",
        ),
        caveat="If the job ran with --accum-freq above 1, OpenCLIP's data time includes compute.",
    ),
    replace(_PADDLE, name="PaddleClas", step_number=rf"\[iter:{_STEP_AND_TOTAL}\]", may_be_cumulative=True),
    replace(
        _PADDLE,
        name="PaddleVideo",
        statistic=LAST_STEP,
        step_number=build_counter_pattern("train step"),
        timestamp=_BRACKETED_TIMESTAMP,
    ),
    replace(
        _PADDLE_OCR,
        step_time=build_field_pattern("avg_batch_cost"),
        data_time=build_field_pattern("avg_reader_cost"),
        step_number=build_counter_pattern("global_step"),
    ),
    replace(_PADDLE_OCR, step_number=build_counter_pattern("iter")),
    replace(_PADDLE, name="PaddleSeg", step_number=build_counter_pattern("iter") + "/"),
    replace(
        _PADDLE,
        name="PaddleDetection",
        statistic=_CROSS_EPOCH_INTERVAL_MEAN,
        data_time=build_field_pattern("data_cost"),
        step_number=rf"\[{_EPOCH}\] \[{_STEP_AND_TOTAL}\]",
    ),
    Format(
        name="BasicSR",
        statistic=Statistic("means of up to 200 steps", SINCE_PREVIOUS_LINE, resets_each_epoch=False),
        step_time=rf"time \(data\): {VALUE}",
        data_time=rf"time \(data\): {NUMBER} \({VALUE}\)",
        step_number=r"iter: {0,12}(?P<step>\d{1,12}(?:,\d{3}){0,3})",
        # Timestamps detect older releases and their forks, which log a single step's times.
        timestamp=rf"-\d\d {_TIME_OF_DAY},",
        restart_marker="start training from epoch",
        warm_up_steps=200,
    ),
    Format(
        name="YOLOX",
        statistic=_CROSS_EPOCH_INTERVAL_MEAN,
        step_time=build_field_pattern("iter_time") + "s",
        data_time=build_field_pattern("data_time") + "s",
        step_number=rf"epoch: {_EPOCH}, iter: {_STEP_AND_TOTAL}",
        restart_marker=r"training start\.\.\.",
    ),
    replace(_MEGATRON, signature=r"batch-generator \.", covers_all_ranks=True),
    _MEGATRON,
    replace(
        _LEROBOT,
        step_time=build_field_pattern("step_s"),
        time_fields=TimeFields.STEP_AND_DATA,
        signature="updt_s",
        covers_all_ranks=True,
    ),
    _LEROBOT,
    _VJEPA,
    _VJEPA_1,
)

_EVERY_STEP = Statistic("the time of every step", SINCE_PREVIOUS_LINE)
CSV_FORMATS = (
    Format(name="V-JEPA 2 CSV", statistic=_EVERY_STEP, step_time="iter-time(ms)", data_time="dataload-time(ms)"),
    Format(
        name="V-JEPA 1 CSV",
        statistic=_EVERY_STEP,
        step_time="wall-time(ms)",
        data_time="gpu-time(ms)",
        time_fields=TimeFields.STEP_AND_COMPUTE,
    ),
)
"""In these entries, `step_time` and `data_time` are column names instead of patterns."""

LOGGERS_WITHOUT_DATA_TIME = {
    "profile stats for: ": 'Lightning\'s AdvancedProfiler distorts times; use profiler="simple"',
    "run_training_batch": "Lightning's table lacks the train_dataloader_next row of releases 1.7 and later",
    "elapsed time per iteration": "Megatron-LM logs it with --timing-log-level 2 --timing-log-option minmax",
    '"_type": "train_epoch"': "PySlowFast's train_epoch rows repeat one timer, so its train_iter rows are required",
    " mfu: ": "torchtitan sends it only to the metrics logger, so pass a CSV export of the metrics",
    "{'loss': ": "the Hugging Face Trainer does not log it",
    "it/s": "a progress bar shows only a rate",
    "s/it": "a progress bar shows only a rate",
}
"""Maps a substring that identifies a logger to the reason that its log has no data time. The first match is used."""
