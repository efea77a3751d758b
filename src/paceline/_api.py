"""The names that `paceline` offers at its top level."""

from paceline._internal.core.errors import CollectiveError as CollectiveError
from paceline._internal.core.errors import MissingPackageError as MissingPackageError
from paceline._internal.core.errors import PacelineError as PacelineError
from paceline._internal.core.errors import PacelineWarning as PacelineWarning
from paceline._internal.core.errors import SettingError as SettingError
from paceline._internal.core.errors import UnsupportedError as UnsupportedError
from paceline._internal.core.errors import UsageError as UsageError
from paceline.accelerator import Accelerator as Accelerator
from paceline.big_modeling import *
from paceline.data_loader import skip_first_batches as skip_first_batches
from paceline.inference import prepare_pippy as prepare_pippy
from paceline.launchers import *
from paceline.parallelism_config import *
from paceline.state import PartialState as PartialState
from paceline.utils import *
