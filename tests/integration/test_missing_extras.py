"""A feature whose optional package is missing names the install command."""

import sys

import pytest
from torch.utils.data import DataLoader

from paceline import Accelerator, DataLoaderConfiguration, DeepSpeedPlugin, MissingPackageError, utils
from tests.support.harness import Cases
from tests.support.toys import mlp

cases = Cases(__file__)
STATEFUL = DataLoaderConfiguration(use_stateful_dataloader=True)
USES = {
    "bitsandbytes": lambda: utils.load_and_quantize_model(mlp(), utils.BnbQuantizationConfig(load_in_8bit=True)),
    "s3fs": lambda: Accelerator().save_state("s3://bucket/run"),
    "torchdata": lambda: Accelerator(dataloader_config=STATEFUL).prepare(DataLoader(range(4))),
    "tqdm": lambda: utils.tqdm(range(4)),
    "torchao": lambda: Accelerator(mixed_precision="fp8").prepare(mlp()),
    "deepspeed": lambda: Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=2)).prepare(mlp()),
}


@cases.on(1)
def test_each_feature_names_its_package():
    for package, use in USES.items():
        sys.modules[package] = None  # Python's own mark for a module that cannot be imported.
        with pytest.raises(MissingPackageError, match=f"Run: pip install {package}$"):
            use()
