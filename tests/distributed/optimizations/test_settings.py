"""`optimize` and `memory_budget` reach a launched script from a flag and from a config file."""

from unittest import mock

import pytest

from paceline._internal.core.settings.optimizations import MEMORY_BUDGET, NAMES, OPTIMIZE
from paceline.errors import SettingError
from tests.support.launching import plan

pytestmark = pytest.mark.usefixtures("own_home")


def as_the_script_sees_them(*words):
    job = plan("--cpu", *words, __file__, "--optimize")
    assert job.command[-2:] == [__file__, "--optimize"]
    with mock.patch.dict("os.environ", job.environment):
        return OPTIMIZE.resolve().value, MEMORY_BUDGET.resolve().value


def test_flags():
    assert as_the_script_sees_them() == ((), None)
    assert as_the_script_sees_them("--optimize") == (NAMES, None)
    assert as_the_script_sees_them("--optimize=compile,chunked-loss") == (("chunked_loss", "compile"), None)
    assert as_the_script_sees_them("--optimize=false", "--memory-budget", "0.8") == ((), "80%")
    with pytest.raises(SettingError, match="complie"):
        as_the_script_sees_them("--optimize=complie")


@pytest.mark.parametrize(
    ("typed", "names"),
    [("true", NAMES), ("yes", NAMES), ("false", ()), ("[compile, tf32]", ("tf32", "compile")), ("TF32", ("tf32",))],
)
def test_config_keys(typed, names, tmp_path):
    (tmp_path / "config.yaml").write_text(f"optimize: {typed}\nmemory_budget: 20 gb\n")
    assert as_the_script_sees_them("--config_file", tmp_path / "config.yaml") == (names, "20GB")
