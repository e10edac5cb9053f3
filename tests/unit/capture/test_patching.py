import types

import av

from dldoctor.capture.patching import Patch


def test_extension_type_patched_and_restored():
    frame = av.VideoFrame(4, 2, "rgb24")
    patch = Patch(av.VideoFrame, "to_ndarray", lambda _frame: "patched")
    result_types = []

    for is_enabled in (False, True, False):
        patch.set_enabled(is_enabled)
        # The repetition makes the interpreter specialize the call.
        result_types.append({type(frame.to_ndarray()).__name__ for _ in range(100)})

    assert result_types == [{"ndarray"}, {"str"}, {"ndarray"}]


def test_later_patch_by_job_preserved():
    library = types.SimpleNamespace(read=min)
    patch = Patch(library, "read", max)
    patch.set_enabled(True)
    library.read = sum

    patch.set_enabled(False)

    assert library.read is sum
