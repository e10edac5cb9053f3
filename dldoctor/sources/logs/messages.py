"""The notes and errors that a `LogRecord` carries into the report."""

from dldoctor.formatting import format_percent
from dldoctor.sources.logs.field_inference import FieldError, FieldInterpretation, FieldMeaning

NO_TIMING_LINES = (
    "No line has both a step time and a data time. "
    "If the fields have unusual names, pass them with --step-field and --data-field."
)
ONLY_FIRST_STEPS = "Every line measures only the first step of an epoch. Log more frequently."
UNNUMBERED_RUNNING_MEANS = (
    "The values are running means that include the warm-up. Log the step number so that they can be inverted."
)
WARM_UP_MAY_BE_INCLUDED = "The log is too short to guarantee that the warm-up is excluded."

_LOSS_REMEDY = "Pass the data time's field as --data-field, even if it is this field."
_FIELD_MEANING_TEMPLATES = {
    FieldMeaning.STEP_INCLUDES_DATA: "The step time is assumed to include the data time.",
    FieldMeaning.STEP_EXCLUDES_DATA: "The step time excludes the data time, so the two were added.",
    FieldMeaning.STEP_IS_SUM: "The step time is a sum over {interval:g} steps, and was divided by {interval:g}.",
    FieldMeaning.BOTH_ARE_SUMS: "The step time and the data time are sums over {interval:g} steps.",
}
_FIELD_ERROR_TEMPLATES = {
    FieldError.STEP_IS_MONOTONIC: "The step time increases monotonically; pass the correct field as --step-field.",
    FieldError.STEP_EQUALS_DATA: "The step time equals the data time; pass the correct field as --step-field.",
    FieldError.DATA_EXCEEDS_TIMESTAMPS: (
        "The data time exceeds the time between timestamps; pass the correct field as --data-field."
    ),
    FieldError.POSSIBLE_LOSS_EXCEEDS_STEP: (
        f"The data field may be a loss, since it exceeds the step time. {_LOSS_REMEDY}"
    ),
    FieldError.POSSIBLE_LOSS_IS_UNCORRELATED: (
        f"The data field may be a loss, since the step time does not vary with it. {_LOSS_REMEDY}"
    ),
    FieldError.STEP_IS_UNCORRELATED: (
        "The step time does not vary with the data time, so it may exclude the wait. "
        "Pass --step-field NAME+data if it does, or --step-field NAME if it includes the wait."
    ),
    FieldError.DATA_MAY_BE_SUM: (
        "According to the timestamps, the step time is a sum over {interval:g} steps. "
        "Pass --step-field NAME if the data time is also a sum, or --step-field NAME/{interval:g} if it is per step."
    ),
}


def describe_interpretation(interpretation: FieldInterpretation) -> str:
    """Describe the error of `interpretation` if it has one, and otherwise its meaning."""
    if interpretation.error:
        template = _FIELD_ERROR_TEMPLATES[interpretation.error]
    else:
        template = _FIELD_MEANING_TEMPLATES[interpretation.meaning]
    return template.format(interval=interpretation.log_interval)


def describe_missing_data_time(reason: str) -> str:
    return f"The log has no usable data time: {reason}."


def describe_unattributed_time(share: float, action: str) -> str:
    """Describe the `share` of Lightning's `action` that no other profiler row accounts for."""
    return (
        f"{format_percent(share)} of {action} is outside training steps and validation. "
        "The profiler has no row for some costs, such as DataLoader worker startup."
    )
