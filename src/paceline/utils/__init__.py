"""Helpers, under the paths that Accelerate gives them. The code is in the layers below."""

from paceline.parallelism_config import *
from paceline.utils.ao import *
from paceline.utils.bnb import *
from paceline.utils.constants import *
from paceline.utils.dataclasses import *
from paceline.utils.deepspeed import *
from paceline.utils.environment import *
from paceline.utils.files import *
from paceline.utils.fsdp_utils import *
from paceline.utils.imports import *
from paceline.utils.launch import *
from paceline.utils.memory import *
from paceline.utils.modeling import *
from paceline.utils.offload import *
from paceline.utils.operations import *
from paceline.utils.other import *
from paceline.utils.profiling import *
from paceline.utils.random import *
from paceline.utils.tqdm import *
from paceline.utils.transformer_engine import *
from paceline.utils.versions import *
