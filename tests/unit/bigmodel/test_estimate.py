import re

import pytest
from transformers import GPT2Config, LlamaConfig

from paceline import get_balanced_memory, infer_auto_device_map
from paceline._internal.bigmodel.estimate import empty_model, estimate
from paceline._internal.cli.main import main


def printed(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        main(["estimate-memory", *map(str, arguments)])
    output = capsys.readouterr()
    return end.value.code, output.out + output.err


def test_gpt2_from_its_config_alone(tmp_path, capsys):
    GPT2Config(architectures=["GPT2LMHeadModel"]).save_pretrained(tmp_path)
    code, text = printed(capsys, tmp_path)
    assert not code and "GPT2LMHeadModel, 124,439,808 parameters" in text
    assert re.search(r"float32\W+147.2 MiB\W+474.7 MiB\W+1.9 GiB", text)
    assert re.search(r"int8\W+73.6 MiB\W+156.4 MiB\W+adapters only", text)
    assert "float32" not in printed(capsys, tmp_path / "config.json", "--dtypes", "bfloat16")[1]


def test_a_folder_without_a_model_is_explained(tmp_path, capsys):
    code, text = printed(capsys, tmp_path)
    assert code == 2 and "config.json" in text


def test_seventy_billion_parameters_are_measured_and_planned_without_memory(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    LlamaConfig(**sizes, num_hidden_layers=80, architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    model = empty_model(str(tmp_path), None, False)
    assert estimate(model, "bfloat16").inference == pytest.approx(2 * 68_976_648_192)
    options = {"no_split_module_classes": ["LlamaDecoderLayer"], "dtype": "bfloat16"}
    budget = get_balanced_memory(model, dict.fromkeys(range(4), "80GB"), **options)
    homes = [home for name, home in infer_auto_device_map(model, budget, **options).items() if ".layers." in name]
    assert [homes.count(gpu) for gpu in range(4)] == [20] * 4
