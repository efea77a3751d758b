"""What Accelerate has and Paceline leaves out, and why. Error messages, `paceline doctor` and the docs share this."""

from __future__ import annotations

_MEGATRON = "Megatron-LM is not supported. `ParallelismConfig` gives tensor, context and sharded data parallelism."
_INSTALLS = "Paceline installs no packages. Install torch-xla with pip."

MODULES = {
    "test_utils": "These are the helpers of Accelerate's own tests. `paceline test` checks an installation.",
    "utils.megatron_lm": _MEGATRON,
    "utils.rich": "Importing it only calls `rich.traceback.install()`. Call that instead.",
    "utils.torch_xla": _INSTALLS,
}

_NAMES_BY_REASON = {
    _MEGATRON: """
        AbstractTrainStep BertTrainStep GPTTrainStep MODEL_CONFIGS_TO_MEGATRON_PARSERS MegatronLMDummyDataLoader
        MegatronLMDummyScheduler MegatronLMPlugin T5TrainStep add_model_config_to_megatron_parser
        avg_losses_across_data_parallel_group parse_bert_config parse_glm4_moe_config parse_gpt2_config
        parse_llama_config parse_t5_config
    """,
    _INSTALLS: "install_xla",
    "These are steps of Accelerate's launcher. Call `commands.launch.launch_command`, or pass `--dry_run`.": """
        prepare_deepspeed_cmd_env prepare_extend_env_parallelism_config prepare_multi_gpu_env
        prepare_sagemager_args_inputs prepare_simple_launcher_cmd_env prepare_tpu setup_fp8_env
    """,
    "It is a probe inside Accelerate's `notebook_launcher`. `paceline test` checks a machine.": "test_launch",
    "Config files are plain YAML or JSON. `load_config_from_file` reads one, and `write_basic_config` writes one.": (
        "BaseConfig ClusterConfig SageMakerConfig"
    ),
    "These describe SageMaker images that are too old for Paceline, and SageMaker's own parallel library.": """
        SAGEMAKER_PARALLEL_EC2_INSTANCES SAGEMAKER_PYTHON_VERSION SAGEMAKER_PYTORCH_VERSION
        SAGEMAKER_TRANSFORMERS_VERSION
    """,
    "These are Accelerate's own minimum versions, and say nothing about Paceline's.": (
        "BETA_SP_AVAILABLE_DEEPSPEED_VERSION BETA_TP_AVAILABLE_TRANSFORMERS_VERSION"
    ),
    "Prepared loaders keep their state in another way. Subclass `DataLoader` and prepare it, or `DataLoaderShard`.": (
        "DataLoaderAdapter DataLoaderStateMixin"
    ),
    "State belongs to the process, because Paceline never runs ranks as threads.": "ThreadLocalSharedDict",
    "Read `accelerator.optimizer_step_was_skipped`, which needs no patch.": "patch_optimizer_step",
    "A torch optimizer is kept under DeepSpeed's offload. To get DeepSpeed's own, build `DeepSpeedCPUAdam`.": (
        "map_pytorch_optim_to_deepspeed"
    ),
    "`load_and_quantize_model` writes quantised layers to its `offload_folder` in another form.": (
        "quantize_and_offload_8bit"
    ),
}
NAMES = {name: reason for reason, names in _NAMES_BY_REASON.items() for name in names.split()}

# Private functions of Accelerate's modules, which programs sometimes replace.
PRIVATE_FUNCTIONS = frozenset(
    """
    _attach_context_parallel_hooks _attach_layerwise_casting_hooks _compiler_disable _convert_nargs_to_dict
    _distributed_checkpoint_to_merged_weights _filter_args _find_final_norm _get_model_state_dict _get_mpirun_args
    _get_param_device _get_parameter_id _get_proper_dtype _gpu_broadcast _gpu_gather _gpu_gather_object
    _init_infer_auto_device_map _is_package_available _neuron_broadcast_object_list _neuron_gather_object _nvidia_smi
    _parse_cpu_list _prepare_sd_options _refuse_recurrent_layers_under_sequence_parallelism _replace_with_bnb_layers
    _set_model_state_dict _tpu_broadcast _tpu_gather _unwrap_optimizer
    """.split()  # noqa: SIM905
)


def reason_for_module(module: str) -> str | None:
    """`module` starts with `accelerate.` or `paceline.`. A package's reason holds for all that is in it."""
    path = module.partition(".")[2] + "."
    return next((reason for name, reason in MODULES.items() if path.startswith(f"{name}.")), None)
