"""Would the drop-in take this call, and give the same result?"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence

from paceline._internal.cli.doctor.findings import Verdict
from paceline._internal.cli.doctor.interface import Ref
from paceline._internal.cli.doctor.values import Constant, Value
from paceline._internal.core.errors import MissingPackageError, PacelineError, suggestion
from paceline._internal.core.kwargs_handlers import KwargsHandler

# Arguments that are in a signature, as in Accelerate's, but are refused once they are used.
_REFUSED = {
    "megatron_lm_plugin": "Megatron-LM is not supported. Use parallelism_config.",
    "torch_tp_plugin": "Pass parallelism_config=ParallelismConfig(tp_size=...) in its place.",
    "enable_async_tp": "Leave it out: the results are the same.",
    "_use_sagemaker_dp": "SageMaker's data-parallel library is not supported. Use torch's own backend.",
}

# The differences in docs/compatibility.md that a call gives away, by the function's name and one of its arguments.
_DIFFERENT = {
    ("reduce", "scale"): "applies `scale` on every device. Accelerate applies it on XLA only.",
    ("prepare_pippy", "num_chunks"): "returns the model's own output structure, for a batch of any size.",
    ("load_checkpoint_and_dispatch", "offload_folder"): (
        "leaves weights that are mapped to the disk in the checkpoint, so keep that in place while the model runs."
    ),
}


def check_call(
    function: Ref, positional: Sequence[Value], keywords: Mapping[str, Value], is_complete: bool
) -> Iterator[tuple[Verdict, str]]:
    """`is_complete` is false if the call unpacks further arguments."""
    if function.is_instance or not callable(function.value):
        return
    try:
        signature = inspect.signature(function.value)
    except (TypeError, ValueError):
        return
    name = function.path.rpartition(".")[2]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    if unknown := [each for each in keywords if each not in signature.parameters and not takes_any]:
        for each in unknown:
            yield Verdict.FAILS, f"{function.path} has no argument {each}.{suggestion(each, signature.parameters)}"
        return
    try:
        bind = signature.bind if is_complete else signature.bind_partial
        given = {**bind(*[None] * function.is_bound, *positional, **keywords).arguments, **keywords}
    except TypeError as error:
        yield Verdict.FAILS, f"{function.path} cannot be called like this: {error}."
        return
    for argument, value in given.items():
        if isinstance(value, Constant) and not value.value:
            continue
        if argument in _REFUSED:
            # A variable may well hold None.
            verdict, unless = (Verdict.DIFFERS, " unless it is None") if value is None else (Verdict.FAILS, "")
            yield verdict, f"{function.path} refuses {argument}{unless}. {_REFUSED[argument]}"
        elif (name, argument) in _DIFFERENT:
            yield Verdict.DIFFERS, f"{function.path} {_DIFFERENT[name, argument]}"
    if is_complete and not positional and (refusal := _refusal_of_options(function.value, keywords)):
        yield Verdict.FAILS, f"{function.path} refuses these options: {refusal}"


def _refusal_of_options(kind: object, keywords: Mapping[str, Value]) -> str | None:
    """Classes of options check their values when they are built, and building one changes nothing."""
    values = {name: each.value for name, each in keywords.items() if isinstance(each, Constant)}
    if not (isinstance(kind, type) and issubclass(kind, KwargsHandler)) or len(values) < len(keywords):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            kind(**values)
    except MissingPackageError:
        return None  # The job's environment may have it.
    except PacelineError as error:
        return str(error)
    return None
