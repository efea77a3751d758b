"""Reading and checking the FP8 options."""

import dataclasses
import pickle

import pytest

from paceline import SettingError
from paceline._internal.core.settings.fp8 import CONFIG, RECIPE_NAME
from paceline._internal.core.settings.training import MIXED_PRECISION
from paceline._internal.launch.planning import plan_job
from paceline._internal.precision.fp8.recipes import settle_fp8
from paceline.utils import AORecipeKwargs, FP8RecipeKwargs, MSAMPRecipeKwargs, TERecipeKwargs
from tests.support.harness import paceline

TE_FILE = """
mixed_precision: fp8
fp8_config:
  amax_compute_algorithm: MAX
  amax_history_length: 16
  backend: TE
  fp8_format: e4m3
  interval: 1
  margin: 2
  override_linear_precision: (false, false, false)
  use_autocast_during_eval: false
"""


@pytest.fixture
def launched(tmp_path, monkeypatch):
    """Gives this process the environment of a launched one."""

    def launch(file="num_processes: 1", **flags):
        (tmp_path / "config.yaml").write_text(file)
        job = plan_job({"config_file": str(tmp_path / "config.yaml"), "cpu": True, **flags}, __file__, [])
        for name, value in job.environment.items():
            monkeypatch.setenv(name, value)

    yield launch
    monkeypatch.undo()


def settle(mode=None, *handlers, **fp8_config):
    return settle_fp8(MIXED_PRECISION.resolve(mode), handlers, fp8_config)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "msmap"}, "one of AO, TE, MSAMP"),
        ({"recipe_name": "colwise"}, "one of tensorwise, rowwise, rowwise_with_gw_hp"),
        ({"opt_level": "O3"}, "one of O1, O2"),
        ({"recipe": "rowwise"}, "Did you mean recipe_name. Its keys are backend, recipe_name, config"),
        ({"config": {"pad": True}}, "keys from cast_config_input, .*pad_inner_dim.*which pad is not"),
        ({"config": {"cast_config_input": {"scaling_type": "delayed"}}}, "scaling_type is one of dynamic, disabled"),
        ({"config": "rowwise"}, "must be a mapping"),
        ({"fp8_format": "E5M2"}, "one of HYBRID, E4M3"),
        ({"interval": 4}, "has dropped"),
        ({"override_linear_precision": [False, False, True]}, "has dropped"),
        ({"backend": "AO", "margin": 2}, "fp8_margin=2 .set in code. contradicts fp8_backend='AO'"),
        ({"margin": 2, "opt_level": "O1"}, "contradicts"),
        ({"recipe_name": "rowwise", "config": {"emulate": True}}, "keep one of them"),
        ({"recipe_name": "rowwise", "enable_fsdp_float8_all_gather": True}, "needs the tensorwise recipe"),
        ({"opt_level": "O1", "optimization_level": "O2"}, "twice"),
        ({"module_filter_func": "lm_head"}, "a function"),
    ],
)
def test_bad_options_are_refused_with_the_choices(options, message):
    with pytest.raises(SettingError, match=message):
        settle("fp8", **options)


@pytest.mark.parametrize(
    ("flags", "file", "message"),
    [
        (["--fp8_backend", "nope"], "{}", "one of AO, TE, MSAMP"),
        (["--fp8_backend", "te", "--fp8_opt_level", "O1"], "{}", "It is an option of MSAMP"),
        ([], "{recipe_name: nope}", "one of tensorwise, rowwise"),
        ([], "{optimization_level: O3}", "one of O1, O2"),
        ([], "{config: {nope: 1}}", "pad_inner_dim"),
    ],
)
def test_the_launcher_refuses_before_any_process_starts(tmp_path, flags, file, message):
    (tmp_path / "config.yaml").write_text(f"mixed_precision: fp8\nfp8_config: {file}\n")
    (tmp_path / "train.py").write_text("print('started')")
    command = ["launch", "--cpu", "--config_file", tmp_path / "config.yaml", *flags, tmp_path / "train.py"]
    result = paceline(*command, check=False)
    assert result.returncode and message in result.stderr
    assert "started" not in result.stdout and "Traceback" not in result.stderr


def test_an_unknown_key_of_the_section_is_named_and_passed_over(tmp_path):
    (tmp_path / "config.yaml").write_text("mixed_precision: fp8\nfp8_config: {nope: 1}\n")
    (tmp_path / "train.py").write_text("print('started')")
    result = paceline("launch", "--cpu", "--config_file", tmp_path / "config.yaml", tmp_path / "train.py")
    assert "started" in result.stdout and "nope" in result.stderr and "recipe_name" in result.stderr


def test_accelerates_config_file_reaches_the_recipe_and_code_wins(launched):
    launched(TE_FILE, fp8_margin="3")
    assert settle().backend == "TE"
    assert dataclasses.astuple(TERecipeKwargs(amax_history_len=8)) == (
        False,
        3,
        1,
        "E4M3",
        8,
        "max",
        (False,) * 3,
        False,
    )
    assert settle(None, AORecipeKwargs()).backend == settle(recipe_name="rowwise").backend == "AO"
    assert settle("no").mode.value == "no"


def test_a_flag_overrides_the_files_backend_or_recipe(launched):
    launched(TE_FILE + "  config: null\n", fp8_backend="torchao", fp8_recipe_name="rowwise")
    assert (settle().backend, settle()[RECIPE_NAME]) == ("AO", "rowwise")
    assert settle(config={"emulate": True})[RECIPE_NAME] is None


@pytest.mark.parametrize(
    ("file", "flags", "mode"),
    [
        ("fp8_config: {backend: AO}", {}, "fp8"),
        ("mixed_precision: bf16", {"fp8_backend": "ao"}, "fp8"),
        ("mixed_precision: bf16\nfp8_config: {backend: AO}", {}, "bf16"),
        (TE_FILE, {"mixed_precision": "fp16"}, "fp16"),
        ("fp8_config: {}", {}, "no"),
    ],
)
def test_options_imply_fp8_unless_overruled(launched, file, flags, mode):
    launched(file, **flags)
    assert MIXED_PRECISION.resolve().value == settle().mode.value == mode


def test_contradictions_in_code_are_refused():
    with pytest.raises(SettingError, match=r"mixed_precision='fp16' .set in code. contradicts"):
        settle("fp16", AORecipeKwargs())
    with pytest.raises(SettingError, match="AORecipeKwargs and TERecipeKwargs and fp8_config"):
        settle("fp8", AORecipeKwargs(), TERecipeKwargs(), backend="AO")


def test_recipes_show_their_values_and_can_be_changed_and_copied():
    recipe = FP8RecipeKwargs(backend="ms-amp", optimization_level="o1")
    assert (recipe.backend, recipe.opt_level) == ("MSAMP", "O1")
    assert (FP8RecipeKwargs().backend, FP8RecipeKwargs(margin=1).backend) == ("AO", "TE")
    assert settle(None, pickle.loads(pickle.dumps(recipe))).by_key()["opt_level"] == "O1"
    assert dataclasses.replace(recipe, opt_level="O2").opt_level == "O2"
    for recipe in (MSAMPRecipeKwargs(), MSAMPRecipeKwargs(optimization_level="O2")):
        recipe.opt_level = "O1"
        assert settle(None, recipe).by_key()["opt_level"] == "O1"


def test_the_launcher_knows_every_field_of_torchaos_config():
    from torchao.float8 import CastConfig, Float8GemmConfig, Float8LinearConfig

    def nulls(kind):
        return dict.fromkeys(each.name for each in dataclasses.fields(kind))

    inner = {"cast_config_input": nulls(CastConfig), "gemm_config_output": nulls(Float8GemmConfig)}
    assert CONFIG.parse(nulls(Float8LinearConfig) | inner) == {name: {} for name in inner}
