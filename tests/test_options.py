import pytest

from pto_inductor.options import OptionError, Options


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        (None, {"tiles": 1}, "Unknown option 'tiles'.*'target', 'handoff'"),
        (None, {"target": "gpu"}, "'auto', 'cpu', 'sim', 'npu'"),
        (None, {"chip": "910B"}, "'950PR_958x'"),
        (None, {"depth": 2.0}, "None, 1, 2"),
        (None, {"preload": -1}, "from 0 up"),
        (None, {"preload": True}, "from 0 up"),
        (None, {"tile": (64, 64)}, "a dict with any of 'm', 'n', 'k'"),
        (None, {"tile": {"x": 64}}, "a dict with any of 'm', 'n', 'k'"),
        (None, {"tile": {"m": 0}}, "positive integer"),
        ("fastest", None, "'default', 'max-autotune'"),
    ],
)
def test_a_wrong_option_lists_the_choices(mode, options, message):
    with pytest.raises(OptionError, match=message):
        Options.parse(mode, options)


def test_max_autotune_is_the_autotune_option():
    assert Options.parse("max-autotune") == Options.parse(None, {"autotune": True}) != Options()
