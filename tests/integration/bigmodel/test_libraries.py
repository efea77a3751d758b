"""Unmodified transformers, PEFT and diffusers, with `import accelerate` giving Paceline."""

import pytest
import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from huggingface_hub import snapshot_download
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    T5ForConditionalGeneration,
)

import paceline
from paceline._internal.bigmodel.hooks.align_devices import is_offloaded
from paceline._internal.bigmodel.mmap_tensors import is_mapped
from paceline.hooks import remove_hook_from_submodules
from tests.support.harness import Cases, assert_no_real_accelerate
from tests.support.versions import needs_transformers, transformers_is_at_least

cases = Cases(__file__, timeout=600)
PROMPT = torch.tensor([[13, 15, 19, 12, 25, 10, 1]])
T5, GPT2 = "google-t5/t5-small", "openai-community/gpt2"


def tokens_of(model):
    return model.generate(PROMPT, max_new_tokens=6, min_new_tokens=6, do_sample=False).tolist()


def logits_of(model):
    with torch.no_grad():
        return model.eval()(PROMPT).logits


def saved_llama(folder, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=30, **sizes, **options))
    model.save_pretrained(folder, max_shard_size="20KB")
    return model


def offloaded(folder, dtype=torch.float32):
    budget = {"cpu": f"{6.25 * dtype.itemsize}KB"}
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="auto", max_memory=budget, torch_dtype=dtype)
    assert set(model.hf_device_map.values()) == {"cpu", "disk"} and is_offloaded(model)
    assert_no_real_accelerate()
    return model


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@cases.on(1)
def test_t5_small_generates_the_resident_tokens_from_disk():
    expected = tokens_of(T5ForConditionalGeneration.from_pretrained(T5))
    model = AutoModelForSeq2SeqLM.from_pretrained(T5, device_map="auto", max_memory={"cpu": "160MB"})
    assert set(model.hf_device_map.values()) == {"cpu", "disk"}
    assert tokens_of(model) == expected


@cases.on(1)
def test_t5_small_in_half_precision(folder):
    needs_transformers("5")
    resident = AutoModelForSeq2SeqLM.from_pretrained(T5, device_map="auto", dtype=torch.float16)
    expected = tokens_of(resident)
    for options in ({"dtype": torch.float16}, {"torch_dtype": torch.float16, "offload_folder": folder}):
        model = AutoModelForSeq2SeqLM.from_pretrained(T5, device_map="auto", max_memory={"cpu": "100MB"}, **options)
        assert is_offloaded(model) and model.dtype == torch.float16
        assert tokens_of(model) == expected


def skip_where_a_whole_model_cannot_load_to_disk():
    if transformers_is_at_least("4.57") and not transformers_is_at_least("5"):
        pytest.skip('with the device map {"": "disk"}, this transformers asks safetensors for the device "disk"')


@cases.on(1)
def test_gpt2_generates_the_resident_tokens_from_disk_and_writes_nothing(folder):
    skip_where_a_whole_model_cannot_load_to_disk()
    expected = tokens_of(GPT2LMHeadModel.from_pretrained(GPT2))
    options = {"device_map": "auto", "max_memory": {"cpu": "100MB"}, "offload_folder": folder}
    assert tokens_of(AutoModelForCausalLM.from_pretrained(GPT2, **options)) == expected
    with paceline.init_empty_weights():
        model = GPT2LMHeadModel(AutoConfig.from_pretrained(GPT2)).eval()
    weights = snapshot_download(GPT2, allow_patterns="model.safetensors")
    assert tokens_of(paceline.load_checkpoint_and_dispatch(model, weights, **options)) == expected
    assert model.hf_device_map == {"": "disk"} and not contents(folder)


@cases.on(1)
def test_an_offloaded_model_is_saved_whole(folder):
    for tied, dtype in ((True, torch.float32), (False, torch.bfloat16)):
        saved_llama(folder / f"{tied}", tie_word_embeddings=tied)
        reference = LlamaForCausalLM.from_pretrained(folder / f"{tied}", torch_dtype=dtype)
        model = offloaded(folder / f"{tied}", dtype=dtype)
        assert tokens_of(model) == tokens_of(reference)
        model.save_pretrained(folder / f"again-{tied}")
        again = LlamaForCausalLM.from_pretrained(folder / f"again-{tied}", torch_dtype=dtype)
        torch.testing.assert_close(again.state_dict(), reference.state_dict())


@cases.on(1)
def test_an_offloaded_model_is_saved_over_its_own_checkpoint(folder):
    skip_where_a_whole_model_cannot_load_to_disk()
    GPT2LMHeadModel(GPT2Config(vocab_size=30, n_embd=8, n_layer=2, n_head=2)).save_pretrained(folder)
    model = GPT2LMHeadModel.from_pretrained(folder, device_map={"": "disk"})
    expected = logits_of(model)
    model.save_pretrained(folder)
    torch.testing.assert_close([logits_of(model), logits_of(GPT2LMHeadModel.from_pretrained(folder))], [expected] * 2)


@cases.on(1)
def test_offloaded_embeddings_are_resized_only_without_their_hooks(folder):
    expected = logits_of(saved_llama(folder))
    for part in ("model.embed_tokens", "lm_head"):
        names = ("model.embed_tokens", "model.layers", "model.norm", "model.rotary_emb", "lm_head")
        device_map = {name: "disk" if name == part else "cpu" for name in names}
        model = LlamaForCausalLM.from_pretrained(folder, device_map=device_map)
        with pytest.raises(ValueError, match=r"shape \(30, 16\).*\(32, 16\).*remove_hook_from_submodules"):
            model.resize_token_embeddings(32, mean_resizing=False)
        remove_hook_from_submodules(model := LlamaForCausalLM.from_pretrained(folder, device_map=device_map))
        model.resize_token_embeddings(32, mean_resizing=False)
        logits = logits_of(paceline.dispatch_model(model, device_map, offload_dir=folder / "offload"))
        assert logits.shape[-1] == 32
        torch.testing.assert_close(logits[..., :30], expected)


@cases.on(1)
def test_converted_experts_share_an_offload_folder_and_are_saved_over_their_shards(folder):
    needs_transformers("5")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    loaded = {}
    for seed in (0, 1):
        torch.manual_seed(seed)
        model = MixtralForCausalLM(MixtralConfig(vocab_size=30, num_hidden_layers=2, num_local_experts=2, **sizes))
        model.save_pretrained(source := folder / str(seed), max_shard_size="20KB")
        on_disk = MixtralForCausalLM.from_pretrained(source, device_map={"": "disk"}, offload_folder=folder / "shared")
        loaded[source] = on_disk, logits_of(model)
    for source, (model, expected) in loaded.items():
        model.save_pretrained(source, max_shard_size="20KB")
        again = MixtralForCausalLM.from_pretrained(source)
        torch.testing.assert_close([logits_of(model), logits_of(again)], [expected] * 2)


@cases.on(1)
def test_an_adapter_is_merged_saved_and_unmerged_on_an_offloaded_model(folder):
    base = saved_llama(folder / "base")
    plain = logits_of(base)
    adapted = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    adapted.save_pretrained(folder / "adapter")
    options = {"max_memory": {"cpu": "25KB"}, "offload_folder": folder / "offload"}
    model = PeftModel.from_pretrained(offloaded(folder / "base"), folder / "adapter", **options)
    model.merge_adapter()
    torch.testing.assert_close(logits_of(model), logits_of(adapted))
    model.unmerge_adapter()
    torch.testing.assert_close(logits_of(model), logits_of(adapted))
    with model.disable_adapter():
        torch.testing.assert_close(logits_of(model), plain)
    model.merge_and_unload().save_pretrained(folder / "merged")
    torch.testing.assert_close(logits_of(LlamaForCausalLM.from_pretrained(folder / "merged")), logits_of(adapted))


@cases.on(1)
def test_transformers_can_turn_off_the_check_of_the_map(folder):
    needs_transformers("5")
    import accelerate
    from transformers.integrations.accelerate import skip_device_map_check

    model, partial_map = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)), {"0": "disk"}
    with pytest.raises(ValueError, match=r"no device to 1\.weight"):
        accelerate.dispatch_model(model, partial_map, offload_dir=folder)
    with skip_device_map_check():
        accelerate.dispatch_model(model, partial_map, offload_dir=folder)
    assert model[0].weight.is_meta and not model[1].weight.is_meta


@cases.on(1)
def test_a_saved_adapter_runs_and_merges_on_an_offloaded_model(folder):
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, modules_to_save=["norm"])
    adapted = get_peft_model(saved_llama(folder / "base"), config)
    adapted.save_pretrained(folder / "adapter")
    before, expected = contents(folder / "base"), logits_of(adapted)
    assert not torch.allclose(expected, logits_of(offloaded(folder / "base")))
    for options in ({}, {"max_memory": {"cpu": "25KB"}, "offload_folder": folder / "offload"}):
        model = PeftModel.from_pretrained(offloaded(folder / "base"), folder / "adapter", **options)
        torch.testing.assert_close(logits_of(model), expected)
        weight = model.base_model.model.model.layers[2].mlp.up_proj.weight
        assert weight.is_meta if options else is_mapped(weight)
        assert all("lora" in file.name or "norm" in file.name for file in (folder / "offload").glob("*.dat"))
        torch.testing.assert_close(logits_of(model.merge_and_unload()), expected)
    assert contents(folder / "base") == before


@cases.on(1)
def test_a_new_adapter_trains_on_an_offloaded_model(folder):
    def adapted(base):
        torch.manual_seed(0)
        return get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False))

    def gradients(model):
        model(PROMPT, labels=PROMPT).loss.backward()
        return [each.grad for each in model.parameters() if each.requires_grad]

    expected = gradients(adapted(saved_llama(folder)))
    with pytest.raises(RuntimeError, match=r"lora.* is on the meta device.*remove_hook_from_submodules"):
        gradients(adapted(offloaded(folder)))
    remove_hook_from_submodules(base := offloaded(folder))
    model = adapted(base)
    device_map = {name: "cpu" if each.requires_grad else "disk" for name, each in model.named_parameters()}
    paceline.dispatch_model(model, device_map, offload_dir=folder / "offload")
    assert is_offloaded(model)
    torch.testing.assert_close(gradients(model), expected)


@cases.on(1)
def test_an_offloaded_model_takes_new_weights_and_gives_them_outside_its_forward(folder):
    plain = saved_llama(folder / "first", tie_word_embeddings=True)
    model = offloaded(folder / "first")
    with torch.no_grad():
        for each in plain.parameters():
            each.add_(torch.randn_like(each))
    plain.save_pretrained(folder / "second", max_shard_size="20KB")
    paceline.load_checkpoint_in_model(model, folder / "second")
    assert is_offloaded(model) and tokens_of(model) == tokens_of(plain)
    hidden = model.model(PROMPT).last_hidden_state
    torch.testing.assert_close(hidden @ model.lm_head.weight.T, logits_of(plain))
    torch.testing.assert_close(*([each.norm() for each in one.parameters()] for one in (model, plain)))
    model.save_pretrained(folder / "third")
    torch.testing.assert_close(LlamaForCausalLM.from_pretrained(folder / "third").state_dict(), plain.state_dict())

    dora = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False, use_dora=True)
    (adapted := get_peft_model(plain, dora)).save_pretrained(folder / "adapter")
    torch.testing.assert_close(logits_of(PeftModel.from_pretrained(model, folder / "adapter")), logits_of(adapted))


def tiny_unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return UNet2DModel(4, layers_per_block=1, norm_num_groups=2, **blocks).eval()


@cases.on(1)
def test_diffusers_offloads_a_pipeline():
    from accelerate.hooks import AlignDevicesHook, CpuOffload

    pipeline = DDIMPipeline(tiny_unet(), DDIMScheduler())

    def image():
        return pipeline(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images

    expected = image()
    pipeline.enable_model_cpu_offload(device="cpu")
    assert isinstance(pipeline.unet._hf_hook, CpuOffload)
    torch.testing.assert_close(image(), expected)
    pipeline.enable_sequential_cpu_offload(device="cpu")
    assert isinstance(pipeline.unet._hf_hook, AlignDevicesHook) and pipeline.unet.conv_in.weight.is_meta
    torch.testing.assert_close(image(), expected)
    pipeline.remove_all_hooks()
    assert not pipeline.unet.conv_in.weight.is_meta
    torch.testing.assert_close(image(), expected)


@cases.on(1)
def test_diffusers_loads_a_model_onto_disk(folder):
    tiny_unet().save_pretrained(folder)
    device_map = {name: "disk" if "blocks" in name else "cpu" for name, _ in tiny_unet().named_children()}
    model = UNet2DModel.from_pretrained(folder, device_map=device_map, offload_folder=folder / "offload")
    sample = torch.rand(1, 3, 4, 4)
    assert is_offloaded(model)
    torch.testing.assert_close(model(sample, 1).sample, tiny_unet()(sample, 1).sample)
