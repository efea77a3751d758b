"""The names that `paceline` offers at its top level."""

from paceline.accelerator import Accelerator as Accelerator
from paceline.big_modeling import *
from paceline.data_loader import skip_first_batches as skip_first_batches
from paceline.errors import *
from paceline.inference import prepare_pippy as prepare_pippy
from paceline.launchers import *
from paceline.parallelism_config import *
from paceline.state import PartialState as PartialState
from paceline.utils import *
