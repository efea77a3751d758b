"""What diffusers' Stable Diffusion training example asks of Accelerate, on tiny models and on both libraries."""

import contextlib
import sys

import diffusers
import pytest
import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel
from packaging.version import Version
from torch.utils.data import DataLoader, TensorDataset
from transformers import CLIPTextConfig, CLIPTextModel

from tests.support.harness import Cases
from tests.support.toys import weights_of

pytestmark = pytest.mark.slow

cases = Cases(__file__)
STEPS_PER_EPOCH, EPOCHS, WIDTH = 2, 2, 8


def frozen_encoders():
    """They must stay whole under ZeRO-3, so the example asks the state for its DeepSpeed plugin."""
    import accelerate

    plugin = accelerate.state.AcceleratorState().deepspeed_plugin if accelerate.state.is_initialized() else None
    with plugin.zero3_init_context_manager(enable=False) if plugin else contextlib.nullcontext():
        sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1}
        text = CLIPTextModel(CLIPTextConfig(vocab_size=10, bos_token_id=0, eos_token_id=1, **sizes))
        pictures = AutoencoderKL(block_out_channels=[WIDTH], norm_num_groups=2)
    return text.requires_grad_(False), pictures.requires_grad_(False)


def denoiser():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    widths = {"block_out_channels": [WIDTH], "cross_attention_dim": WIDTH, "attention_head_dim": 2}
    return UNet2DConditionModel(layers_per_block=1, norm_num_groups=2, **blocks, **widths)


def store_in_diffusers_format(accelerator, average):
    def save(models, weights, folder):
        if accelerator.is_main_process:
            average.save_pretrained(f"{folder}/average")
            models[0].save_pretrained(f"{folder}/unet")
            weights.clear()

    def load(models, folder):
        average.load_state_dict(EMAModel.from_pretrained(f"{folder}/average", UNet2DConditionModel).state_dict())
        model, saved = models.pop(), UNet2DConditionModel.from_pretrained(folder, subfolder="unet")
        model.register_to_config(**saved.config)
        model.load_state_dict(saved.state_dict())

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def train(folder, resume=None):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration, set_seed

    project = ProjectConfiguration(project_dir=str(folder), logging_dir=str(folder / "logs"))
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, log_with="tensorboard", project_config=project)
    accelerator.native_amp = False  # The example does so on a Mac.
    set_seed(0)
    (text, pictures), unet, noising = frozen_encoders(), denoiser(), DDPMScheduler(10)
    average = EMAModel(unet.parameters(), model_cls=UNet2DConditionModel, model_config=unet.config)
    store_in_diffusers_format(accelerator, average)
    ranks = accelerator.num_processes
    optimizer = torch.optim.AdamW(unet.parameters(), lr=0.01, eps=1e-3)
    scheduler = get_scheduler("linear", optimizer, num_warmup_steps=ranks, num_training_steps=6 * ranks)
    count = 2 * STEPS_PER_EPOCH * ranks
    loader = DataLoader(TensorDataset(torch.rand(count, 3, 4, 4), torch.randint(10, (count, 3))), shuffle=True)
    unet, optimizer, loader, scheduler = accelerator.prepare(unet, optimizer, loader, scheduler)
    if accelerator.is_main_process:
        accelerator.init_trackers("pictures", {"seed": 0})

    step, seen = 0, {}

    def note():
        shadow = torch.cat([each.flatten() for each in average.shadow_params])
        moments = sum(each["exp_avg"].sum() for each in optimizer.state.values())
        seen[step] = weights_of(unet), shadow, moments, scheduler.get_last_lr()

    if resume is not None:
        accelerator.load_state(str(resume))
        step = int(resume.name.removeprefix("checkpoint-"))
        if Version(diffusers.__version__) < Version("0.32"):  # Its `from_pretrained` drops the average's count.
            average.optimization_step = step
        note()
    for _ in range(step // STEPS_PER_EPOCH, EPOCHS):
        for picture, caption in loader:
            with accelerator.accumulate(unet):
                latents = pictures.encode(picture).latent_dist.sample()
                noise, level = torch.randn_like(latents), torch.randint(10, (1,))
                guess = unet(noising.add_noise(latents, noise, level), level, text(caption)[0]).sample
                loss = (guess - noise).square().mean()
                mean_loss = accelerator.gather(loss.detach().repeat(1)).mean()
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(unet.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                average.step(unet.parameters())
                step += 1
                note()
                accelerator.log({"loss": mean_loss.item()}, step=step)
                if step == STEPS_PER_EPOCH and accelerator.is_main_process:
                    accelerator.save_state(str(folder / f"checkpoint-{step}"))
        for tracker in accelerator.trackers:
            tracker.writer.add_images("validation", picture.numpy(), step)
    accelerator.wait_for_everyone()
    assert isinstance(accelerator.unwrap_model(unet), UNet2DConditionModel)
    for tracker in accelerator.trackers:  # Accelerate's `end_training` would also destroy the process group.
        tracker.finish()
    return seen


@cases.recorded
def unbroken_and_resumed(folder):
    with pytest.MonkeyPatch.context() as patch:
        if sys.modules["accelerate"].Accelerator.__module__.startswith("paceline"):
            patch.setattr("paceline._internal.checkpoint.participation.FIRST_WAIT", 0.1)  # For a save on rank 0 alone.
        unbroken, checkpoint = train(folder), folder / f"checkpoint-{STEPS_PER_EPOCH}"
    assert (checkpoint / "unet/config.json").exists() and not list(checkpoint.glob("model*"))
    assert list((folder / "logs/pictures").glob("events.*"))
    return unbroken, train(folder / "again", checkpoint)


@pytest.mark.parametrize("processes", [1, 2])
def test_it_trains_with_accelerates_numbers_and_resumes_through_its_hooks(processes):
    ours = cases.results(unbroken_and_resumed, processes)
    theirs = cases.results(unbroken_and_resumed, processes, library="accelerate")
    for (unbroken, resumed), (expected, _) in zip(ours, theirs, strict=True):
        torch.testing.assert_close(unbroken, expected, atol=1e-5, rtol=1e-4)
        assert list(resumed) == [2, 3, 4] and not torch.equal(resumed[2][0], resumed[4][0])
        # Rank 0 has saved alone, so the other ranks' random state is not in the checkpoint.
        for step in resumed if processes == 1 else [2]:
            torch.testing.assert_close(resumed[step], unbroken[step])
