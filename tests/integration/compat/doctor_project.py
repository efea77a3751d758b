"""A project with planted faults. A comment `# fails: words` or `# differs: words` marks each line that has one."""

import json

TRAIN = """
import importlib, inspect, sys
from typing import TYPE_CHECKING, Optional
from unittest import mock

import accelerate
import accelerate.test_utils  # fails: no module 'accelerate.test_utils'
import accelerate.utils as utils
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.no_such_module import anything  # fails: no module 'accelerate.no_such_module'
from accelerate.utils import (
    DistributedDataParallelKwargs,
    MegatronLMPlugin,  # fails: Megatron-LM is not supported
    set_seed,
    no_such_helper as helper,  # fails: no 'no_such_helper'
)

open("it_ran", "w")
helper()
utils.no_such_function()  # fails: no 'no_such_function'
accelerate.utils.modeling.no_such_function  # fails: no 'no_such_function'
getattr(utils, "no_such_function")  # fails: no 'no_such_function'
getattr(utils, "no_such_function", None)
importlib.import_module("accelerate.utils.megatron_lm")  # fails: Megatron-LM

accelerator = Accelerator(mixed_precison="bf16")  # fails: Did you mean mixed_precision?
Accelerator(megatron_lm_plugin=None, **options)
Accelerator(megatron_lm_plugin=args.plugin)  # differs: unless it is None
set_seed(1, True, False, 4)  # fails: too many positional arguments
accelerator.backward()  # fails: missing a required argument
accelerator.backward(*losses)
accelerator.reduce(loss, "sum", 0.5)  # differs: applies `scale` on every device
accelerator._prepare_fsdp(model)  # fails: private to Accelerate
accelerator.wait_for_everybody()  # fails: Did you mean wait_for_everyone?
accelerator.state.deepspeed_plugin
accelerator.gradient_state.no_such_flag  # fails: GradientState has no 'no_such_flag'
accelerator.my_counter += accelerator.num_processes + accelerator.set_elsewhere
accelerator.num_processes = 4  # fails: num_processes
accelerator.even_batches = False
PartialState().no_such_rank  # fails: PartialState has no 'no_such_rank'
utils.TERecipeKwargs(fp8_format="E5M2")  # fails: E5M2
utils.TERecipeKwargs(fp8_format="HYBRID")
inspect.getsource(Accelerator.prepare)  # differs: reads the source of Accelerator.prepare

accelerate.accelerator.fsdp2_prepare_model = my_prepare  # differs: fsdp2_prepare_model
setattr(accelerate.accelerator, "fsdp2_prepare_model", my_prepare)  # differs: fsdp2_prepare_model
mock.patch("accelerate.accelerator.fsdp2_prepare_model", my_prepare)  # differs: fsdp2_prepare_model
mock.patch("accelerate.utils.no_such_function")  # fails: no 'no_such_function'
accelerate.big_modeling.check_device_map = my_check
original = Accelerator._prepare_deepspeed  # fails: private to Accelerate
Accelerator._prepare_deepspeed = my_prepare  # differs: never calls
Accelerator._my_original = Accelerator.prepare
Accelerator._is_patched = True
Accelerator.clip_grad_norm_ = my_clip


class MyAccelerator(Accelerator):
    def __init__(self):
        super().__init__(no_such_option=1)  # fails: no argument no_such_option
        self._my_helper()

    def _my_helper(self):
        return super().prepare_model(self.model)

    def _prepare_one(self, value):  # differs: never calls it
        return super()._prepare_one(value)  # fails: private to Accelerate


class Runner:
    def __init__(self):
        self.accelerator = Accelerator()

    def run(self, other: Optional[Accelerator], text: "Accelerator"):
        self.accelerator._no_such_list  # fails: private to Accelerate
        other._no_such_list  # fails: private to Accelerate
        text._no_such_list  # fails: private to Accelerate


def by_its_usual_name(accelerator, utils):
    utils.belongs_to_the_project()
    return accelerator._no_such_list  # fails: private to Accelerate


def with_a_later_import():
    return late.no_such_function()  # fails: no 'no_such_function'


from accelerate import hooks as late
"""

GUARDED = """
import contextlib, inspect
from typing import TYPE_CHECKING

import accelerate
from accelerate import Accelerator, DistributedType
from packaging import version

if TYPE_CHECKING:
    from accelerate.utils import OnlyForTyping
try:
    from accelerate.utils import from_a_later_version
    IS_NEW = True
except ImportError:
    from accelerate.utils import set_seed as from_a_later_version
    IS_NEW = False
if IS_NEW:
    from_a_later_version(no_such_option=1)
else:
    from_a_later_version(no_such_option=1)  # fails: set_seed has no argument no_such_option
try:
    from accelerate.utils import MegatronLMPlugin  # differs: fallback runs instead
except ImportError:
    MegatronLMPlugin = None
try:
    from accelerate.utils import needed  # fails: no 'needed'
except ImportError:
    raise SystemExit("Install it")
try:
    from accelerate.utils import needed_too  # fails: no 'needed_too'
except KeyError:
    pass
with contextlib.suppress(AttributeError):
    accelerate.utils.no_such_function()

accelerator = Accelerator()
accelerator.set_elsewhere = 1
if hasattr(accelerate.utils, "no_such_function"):
    accelerate.utils.no_such_function()
if hasattr(accelerator, "use_fp16") and accelerator.use_fp16:
    pass
if version.parse(accelerate.__version__) < version.parse("0.20"):
    Accelerator(logging_dir="logs")
else:
    Accelerator(logging_dir="logs")  # fails: no argument logging_dir
if "dispatch_batches" in inspect.signature(Accelerator.__init__).parameters:
    Accelerator(dispatch_batches=True)
if accelerator.distributed_type == DistributedType.MEGATRON_LM:
    from accelerate.utils import MegatronLMDummyScheduler
DEBUG = False
if DEBUG:
    accelerate.no_such_name  # fails: no 'no_such_name'


def returns_early():
    if not hasattr(accelerate, "no_such_name"):
        return
    accelerate.no_such_name
"""

VERSIONS = """
import importlib.metadata, sys

from accelerate import __version__ as found
from packaging.version import Version, parse
from transformers.utils import is_accelerate_available
from transformers.utils.versions import require_version

NEWEST = "1.7.0"


def requirements():
    require_version("accelerate>=0.34.0,<=1.15.0")  # fails: reports version 1.16.0
    require_version("accelerate>=0.34.0")
    require_version("peft<=0.1")
    assert found.startswith("0.")  # fails: stops the program
    assert tuple(int(part) for part in found.split(".")[:2]) >= (0, 30)
    assert tuple(map(int, found.split("."))) < (1, 0)  # fails: stops the program


def too_new():
    if parse(importlib.metadata.version("accelerate")) > Version(NEWEST):  # fails: stops the program
        raise RuntimeError("Too new")


def too_old():
    if not is_accelerate_available("9.0"):  # fails: stops the program
        sys.exit("Too old")


def fine(wants_much):
    if not is_accelerate_available(min_version="1.0"):
        raise ImportError("Too old")
    if parse(importlib.metadata.version("torch")) > Version(NEWEST):
        raise RuntimeError("Another package")
    if is_accelerate_available("1.0") and wants_much:
        raise ValueError("Another reason")
"""

TRAINER = """
import torch
from transformers import Trainer


class MyTrainer(Trainer):
    def step(self):
        torch.accelerator.synchronize()
        self.accelerator.backward(self.loss)
        return self.accelerator._prepare_tp  # fails: private to Accelerate


class Other:
    def step(self, accelerator):
        return self.accelerator.setup_device(accelerator.strategy)
"""

LAUNCH = """
# accelerate launch --in_a_comment train.py
accelerate launch --num_processes "$(nproc --all)" --mixed-precision bf16 train.py --any_flag
srun bash -c "accelerate launch --multi_gpu \\
    --use_megatron_lm --mixed_precision=bf17 train.py"  # fails: Megatron-LM  # fails: bf17
python -m accelerate.commands.launch --num_proceses 2 train.py  # fails: Did you mean --num_processes?
accelerate launch $FLAGS --any_flag
"""

CONFIG = "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\nnum_processes: 2\n"

NOTEBOOK = {
    "cells": [
        {"cell_type": "markdown", "source": ["from accelerate import in_prose"]},
        {"cell_type": "code", "source": ["%pip install accelerate\n", "import accelerate"]},
        {"cell_type": "code", "source": "!accelerate launch --fp16 train.py\naccelerate.no_such_name"},
    ]
}

FILES = {
    "train.py": TRAIN,
    "lib/guarded.py": GUARDED,
    "lib/versions.py": VERSIONS,
    "lib/trainer.py": TRAINER,
    "lib/own.py": "from .accelerate import own_module\nfrom accelerated import other_package\n",
    "lib/python2.py": "import accelerate\nprint 'old'  # not checked: cannot parse\n",
    "run.sh": LAUNCH,
    "requirements.txt": "accelerate==0.33.0  # differs: written for accelerate==0.33.0\nfast-accelerate==0.1\n",
    "configs/good.yaml": CONFIG,
    "configs/typo.yaml": CONFIG + "mixed_precison: bf16  # fails: Did you mean mixed_precision?\n",
    "configs/megatron.yml": "num_processes: 2\ndistributed_type: MEGATRON_LM  # fails: Megatron-LM\n",
    "configs/template.yaml": "distributed_type: MULTI_GPU  # not checked: template\nnum_processes: ${GPUS}\n",
    "configs/another_tool.yaml": "trainer:\n  distributed_type: ddp\n",
    "configs/deepspeed.json": json.dumps({"zero_optimization": {"stage": 3}}),
    "environment/pyvenv.cfg": "",
    "environment/lib/theirs.py": "from accelerate import no_such_name\n",
    ".git/theirs.py": "from accelerate import no_such_name\n",
}
