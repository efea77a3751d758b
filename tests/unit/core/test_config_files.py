"""Config files as Accelerate has written them, and as people type them."""

import importlib.resources
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline._internal.core.config_file import default_config_path, load_config_from_file, write_config
from paceline._internal.core.errors import SettingError, UnsupportedError
from tests.support.harness import ROOT
from tests.support.launching import plan

pytestmark = pytest.mark.usefixtures("own_home")

SAMPLE = "distributed_type: MULTI_CPU\nnum_processes: 2\nfsdp_config:\n  fsdp_version: 2\n"
MEANT = {"distributed_type": "MULTI_CPU", "num_processes": 2, "fsdp_config": {"fsdp_version": 2}}


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config_from_file(tmp_path / "c.yaml").to_dict()

    return load


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("mixed_precision: no", {"mixed_precision": "no"}),
        ("mixed_precision: false", {"mixed_precision": "no"}),
        ("distributed_type: multi_cpu", {"distributed_type": "MULTI_CPU"}),
        ("distributed_type: NO", {"distributed_type": "NO"}),
        ('num_processes: "2"', {"num_processes": 2}),
        ("Num-Processes:\t010", {"num_processes": 10}),
        ("num_processes: -1\ngpu_ids: ''\nfsdp_config:\nfp8_config: {}", {}),
        ("gpu_ids: 0", {"gpu_ids": "0"}),
        ("gpu_ids: [0, 2]", {"gpu_ids": "0,2"}),
        ("gpu_ids: '[all]'", {"gpu_ids": "all"}),
        ('debug: "false"', {"debug": False}),
        ("use_cpu: yes", {"use_cpu": True}),
        ("num_machines: 1:4", {"num_machines": "1:4"}),
        ("fp8_config: {override_linear_precision: false}", {}),
        (
            "distributed_type: TP\ntp_config: {tp_size: 2}",
            {"distributed_type": "MULTI_GPU", "parallelism_config": {"parallelism_config_tp_size": 2}},
        ),
        ("fp16: true", {"mixed_precision": "fp16"}),
        (
            "num_machines: &n 2\nnum_processes: *n\n<<: {debug: on}",
            {"num_machines": 2, "num_processes": 2, "debug": True},
        ),
        (json.dumps({"log_dir": "\U0001f600"}), {"log_dir": "\U0001f600"}),
    ],
)
def test_values_are_read_as_meant(load, text, meant):
    assert load(text) == meant


@pytest.mark.parametrize(
    "data",
    [
        *(SAMPLE.encode(name) for name in ("utf-16", "utf-8-sig")),
        json.dumps(MEANT, indent="\t").encode("utf-8-sig"),
        json.dumps(MEANT, separators=(",", ":")).encode("utf-16"),
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("  ", "\t"),
        SAMPLE.replace(": ", ":\t").replace("\n", "\t\n"),
        f"# caf\xe9\u00a0\n---\n{SAMPLE}---\n",
    ],
)
def test_encodings_and_white_space_make_no_difference(load, data):
    assert load(data) == MEANT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("debug: true\nnum_proceses: 2", "line 2: there is no setting num_proceses. Did you mean num_processes?"),
        ("fsdp_confg:\n  fsdp_version: 2", "line 1: there is no setting fsdp_confg. Did you mean fsdp_config?"),
        ("zero_stage: 2", "Did you mean zero_stage, under deepspeed_config?"),
        ("debug: true\n\ndebug: false", "line 3: debug is already set on line 1"),
        ('{"debug": true,\n"debug": false}', "line 2: debug is already set on line 1"),
        ("cpu: true\nuse_cpu: false", "line 2: use_cpu is already set on line 1"),
        ("fp16: true\nmixed_precision: bf16", "line 1: fp16 contradicts mixed_precision on line 2"),
        ("", "line 1: the file is empty"),
        ("# nothing\n", "line 1: the file is empty"),
        ("num_processes:2", "line 1: expected lines such as"),
        ("debug: true\n  num_processes: 2", "line 2: mapping values are not allowed here. Check the indentation"),
        ("debug: true\n---\ndebug: false", "line 3: a second document"),
        ("fsdp_config: 2", "line 1: fsdp_config is a section"),
        ("\nmixed_precision: bf61", "line 2), but it must be one of no, fp8, fp16, bf16 (nearest: bf16)"),
        ("num_processes: true", "line 1), but it must be a whole number"),
        ("debug: !!python/object/apply:os.getcwd []", "line 1: the tag"),
        (b"debug: true\nlog_dir: caf\xe9\n", "line 2: this is not UTF-8 text"),
        (f"# caf\xe9\n{SAMPLE}".encode("cp1252"), "line 1: this is not UTF-8 text"),
        (b"PK\x03\x04", "this is not UTF-8 text"),
        *(
            (SAMPLE.encode(name), "Save the file as YAML or JSON in UTF-8")
            for name in ("utf-16-le", "utf-16-be", "utf-32")
        ),
        (f"```yaml\n{SAMPLE}```\n", "Line 1 has a Markdown fence"),
        ("// A comment: see below\n" + json.dumps(MEANT), "Line 1 has a // comment"),
        ('{\n"debug": true, // A comment\n"use_cpu": true}', "Line 2 has a // comment"),
        (SAMPLE.replace(" ", "\u00a0"), "has a no-break space"),
        (SAMPLE.replace("  ", "\u00a0\u00a0"), "line 4: this has a no-break space"),
        ("debug: true\n\ufeffuse_cpu: true", "line 2: this has an invisible character"),
        ("mixed_precision: \u201cBF16\u201d", "line 1: this has a curly quote"),
        ("a: " + "[" * 30000, "at most 8 levels of nesting"),
        ("a: &a [*a]", "8 levels at most"),
        ("a: &a 1\nb: [" + "*a," * 40 + "]", "at most 32 aliases"),
        (f"a: &a [{'1,' * 30}]\nb: &b [{'*a,' * 15}]\nc: [{'*b,' * 15}]", "may expand to 2000 values"),
        ("#" * 70000, "over 64 KiB"),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_a_faulty_file_is_refused_with_its_name_line_and_cause(load, text, message):
    with pytest.raises(SettingError) as refusal:
        load(text)
    assert "c.yaml" in str(refusal.value) and message in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "  fsdp_verison: 1",
            "line 5: there is no setting fsdp_config.fsdp_verison, so it has no effect. Did you mean fsdp_version?",
        ),
        ("  num_processes: 3", "Did you mean num_processes, at the top level?"),
        ("fp8_config:\n  zzz: 2", "The keys of fp8_config are backend, "),
        ("deepspeed_config:\n  seq_parallel_communication_data_type: bf16", "line 6: there is no setting deepspeed_"),
        ("num_processes: '2'", "line 5: num_processes has the same value on line 2"),
        ("  fsdp_version: 2", "line 5: fsdp_version has the same value on line 4"),
        ("fsdp_config: {fsdp_version: 2}", "line 5: fsdp_config has the same value on line 3"),
        ("fsdp_config.fsdp_version: 2", "fsdp_config.fsdp_version has the same value"),
    ],
)
def test_a_key_that_accelerate_passes_over_gets_a_warning_and_the_job_runs(load, tmp_path, text, message):
    assert load(SAMPLE + text) == MEANT
    job = plan("--config_file", tmp_path / "c.yaml", __file__)
    assert job.processes == 2 and sum("c.yaml" in note and message in note for note in job.notes) == 1


TEXTS = ["a\tb", "//server/share", "a\n//server/share\n```\nb", "\u201cq\u201d", "a\u00a0b\u200b", "caf\xe9 \U0001f600"]


@pytest.mark.parametrize("text", TEXTS, ids=ascii)
def test_a_value_is_never_changed(load, tmp_path, text):
    content = {"commands": [text], "additional_args": {"environment": {"Name": text, text: "value"}}}
    assert load(json.dumps(content, ensure_ascii=False, indent="\t")) == content
    block = "".join(f"    {line}\n" for line in text.splitlines())
    assert load(f"commands:\n  - |-\n{block}") == {"commands": [text]}
    for name in ("written.yaml", "written.json"):
        write_config(content, tmp_path / name)
        assert load_config_from_file(tmp_path / name).to_dict() == content


@pytest.mark.parametrize("name", ["default.yaml", "many_keys.yaml", "many_keys.json"])
def test_files_that_the_first_release_wrote(name):
    path = ROOT / "tests" / "released" / "configs" / name
    written = json.loads(path.read_text()) if name.endswith(".json") else yaml.safe_load(path.read_text())
    assert load_config_from_file(path).to_dict() == written


PIECES = [
    *SAMPLE.split(),
    *"\n\n  :-[]{},'\"#&*!|>?%\\",
    "\t",
    "&a",
    "*a",
    "<<",
    "!!map",
    "!!int",
    "gpu_ids: ",
    "fp16: ",
    "\\U",
]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12))
def test_no_file_gives_a_raw_exception(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "fuzz.yaml"
    path.write_text("".join(pieces))
    try:
        assert isinstance(load_config_from_file(path).to_dict(), dict)
    except SettingError as error:
        assert "fuzz.yaml" in str(error)


def test_the_keys_of_old_versions_get_their_present_names(load):
    old = {
        "compute_environment": "LOCAL_MACHINE",
        "command_file": None,
        "deepspeed_config": {},
        "distributed_type": "FSDP",
        "downcast_bf16": "no",
        "dynamo_backend": "INDUCTOR",
        "fsdp_config": {
            "fsdp_backward_prefetch_policy": "BACKWARD_PRE",
            "min_num_params": 2000,
            "sharding_strategy": 1,
        },
        "ipex_config": {"ipex": False},
        "main_process_ip": None,
        "megatron_lm_config": {},
        "tpu_name": None,
    }
    content = load(yaml.safe_dump(old))
    assert content["dynamo_config"] == {"dynamo_backend": "INDUCTOR"}
    assert content["fsdp_config"] == {
        "fsdp_backward_prefetch": "BACKWARD_PRE",
        "fsdp_min_num_params": 2000,
        "fsdp_sharding_strategy": "FULL_SHARD",
    }
    assert "ipex_config" not in content


def test_every_config_file_that_trl_ships_can_be_launched():
    files = [
        file for file in (importlib.resources.files("trl") / "accelerate_configs").iterdir() if ".yaml" in file.name
    ]
    jobs = {file.name: plan("--config_file", file, "--cpu", __file__) for file in files}
    assert jobs["fsdp2.yaml"].environment["ACCELERATE_USE_FSDP"] == "true"
    assert jobs["zero3.yaml"].environment["ACCELERATE_DEEPSPEED_ZERO_STAGE"] == "3"
    assert (jobs["multi_gpu.yaml"].processes, jobs["single_gpu.yaml"].processes) == (8, 1)


@pytest.mark.parametrize("kind", ["MEGATRON_LM", "MULTI_GPU"])
def test_files_for_megatron_are_read_and_launching_is_refused(kind):
    content = {"distributed_type": kind, "megatron_lm_config": {"megatron_lm_tp_degree": 2}}
    write_config(content, default_config_path())
    assert load_config_from_file(None).to_dict() == content
    with pytest.raises(UnsupportedError, match="ParallelismConfig"):
        plan(__file__)


@pytest.mark.parametrize(
    ("processes", "section", "expected"),
    [
        (
            8,
            {"tp_degree": 2, "pp_degree": "2", "num_micro_batches": 6, "use_distributed_optimizer": True},
            {"pp_size": 2, "tp_size": 2, "dp_shard_size": 2, "pp_num_microbatches": 6},
        ),
        (4, {"pp_degree": 2, "use_distributed_optimizer": "false"}, {"pp_size": 2, "dp_replicate_size": 2}),
        (4, {"expert_model_parallel_size": 2, "recompute_activations": True}, {"ep_size": 2, "dp_shard_size": 4}),
        (None, {"context_parallel_size": 2, "tp_degree": 2, "pp_degree": None}, {"tp_size": 2, "cp_size": 2}),
    ],
)
def test_the_refusal_of_megatron_has_lines_that_launch_the_same_layout(processes, section, expected):
    section = {f"megatron_lm_{key}": value for key, value in (section | {"gradient_clipping": 0.5, "odd": 1}).items()}
    kept = {"use_cpu": True} | ({"num_processes": processes} if processes else {})
    write_config(kept | {"distributed_type": "MEGATRON_LM", "megatron_lm_config": section}, default_config_path())
    with pytest.raises(UnsupportedError, match=r"clip_grad_norm_\(.*0\.5\).*no key here: megatron_lm_odd\.") as refusal:
        plan(__file__)
    lines = yaml.safe_load(str(refusal.value).split("\n\n")[1])
    assert lines["parallelism_config"] == {f"parallelism_config_{key}": value for key, value in expected.items()}
    assert ("fsdp_config" in lines) == ("megatron_lm_recompute_activations" in section)
    write_config(
        kept | lines | {"distributed_type": lines["distributed_type"].replace("GPU", "CPU")}, default_config_path()
    )
    job = plan(__file__)
    assert job.processes == (processes or 4)
    assert {key: int(job.environment[f"PARALLELISM_CONFIG_{key.upper()}"]) for key in expected} == expected


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"megatron_lm_tp_degree": 3}, "tp_size=3, and 8 processes cannot be divided"),
        ({"megatron_lm_pp_degree": "two"}, "megatron_lm_pp_degree is 'two', but it must be a whole number"),
        ("tp=2", "must be a section"),
    ],
)
def test_a_layout_for_megatron_that_makes_no_sense_is_named(section, message):
    write_config({"num_processes": 8, "megatron_lm_config": section}, default_config_path())
    with pytest.raises(UnsupportedError, match=message):
        plan(__file__)
