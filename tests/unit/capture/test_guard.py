import functools
import signal
import traceback
from unittest.mock import Mock

import pytest

from dldoctor.capture.guard import instrument_function, isolate_errors
from dldoctor.system.signals import remember_signal_handler, suppress_errors


def raise_timeout(*_):
    raise TimeoutError


def replace_self_and_raise(number, _frame):
    instrument_function("signals", signal.signal, remember_signal_handler)(number, signal.SIG_IGN)
    raise TimeoutError


class Handler:
    def __call__(self, *_):
        raise TimeoutError

    def handle_signal(self, *_):
        raise TimeoutError


@pytest.fixture(
    params=[
        raise_timeout,
        replace_self_and_raise,
        functools.partial(raise_timeout),
        Handler(),
        Handler().handle_signal,
    ],
    ids=["function", "self_replacing", "partial", "callable_object", "method"],
)
def raise_signal(request):
    """Return a function that delivers a signal whose handler raises TimeoutError."""
    previous_handler = signal.signal(signal.SIGUSR1, request.param)
    yield lambda *_: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous_handler)


def create_hooks():
    return {"before": Mock(return_value="state"), "after": Mock(), "cancel": Mock()}


def test_hooks_receive_state_and_result():
    hooks = create_hooks()
    wrapper = instrument_function("probe", abs, replace_arguments=lambda _state, value: (2 * value,), **hooks)

    assert wrapper(-3) == 6
    hooks["before"].assert_called_once_with(-3)
    hooks["after"].assert_called_once_with("state", 6, None)
    hooks["cancel"].assert_not_called()


def test_none_state_skips_after_hook():
    after = Mock()

    assert instrument_function("probe", abs, lambda _value: None, after)(-3) == 3
    after.assert_not_called()


def test_job_exception_propagates_without_wrapper_frame():
    hooks = create_hooks()

    with pytest.raises(ValueError) as raised:
        instrument_function("probe", int, **hooks)("text")

    assert [frame.filename for frame in traceback.extract_tb(raised.tb)] == [__file__]
    hooks["after"].assert_called_once_with("state", None, raised.value)


@pytest.mark.parametrize("hook_name", ["before", "after"])
def test_hook_error_disables_hooks_with_one_warning(hook_name, caplog):
    hooks = create_hooks()
    hooks[hook_name].side_effect = RuntimeError("sample text")
    wrapper = instrument_function("probe", abs, **hooks)

    assert [wrapper(-3), wrapper(-4)] == [3, 4]
    hooks[hook_name].assert_called_once()
    hooks["cancel"].assert_called_once_with(-3)
    (message,) = caplog.messages
    assert "RuntimeError" in message
    assert "sample text" not in message


@pytest.mark.parametrize("hook_name", ["before", "after"])
def test_signal_handler_exception_propagates_and_keeps_hooks(hook_name, raise_signal, warning_topics):
    hooks = create_hooks()
    hooks[hook_name].side_effect = raise_signal
    wrapper = instrument_function("probe", abs, **hooks)

    with pytest.raises(TimeoutError):
        wrapper(-3)
    hooks[hook_name].side_effect = None
    wrapper(-4)

    hooks["cancel"].assert_called_once_with(-3)
    hooks["after"].assert_called_with("state", 4, None)
    assert warning_topics == set()


def test_keyboard_interrupt_propagates():
    with pytest.raises(KeyboardInterrupt):
        instrument_function("probe", abs, Mock(side_effect=KeyboardInterrupt))(-3)


@pytest.mark.parametrize("context", [isolate_errors("probe"), suppress_errors(OSError)], ids=["isolate", "suppress"])
def test_context_manager_suppresses_only_own_errors(context, raise_signal):
    with context:
        raise TimeoutError

    with pytest.raises(TimeoutError), context:
        raise_signal()
