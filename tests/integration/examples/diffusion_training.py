"""A script in the manner of diffusers' training examples. It knows only the name `accelerate`."""

import argparse
import math
import os

import torch
from accelerate import Accelerator
from accelerate.logging import get_logger
from accelerate.utils import ProjectConfiguration, set_seed
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", required=True)
parser.add_argument("--resume_from_checkpoint")
args = parser.parse_args()
EPOCHS, ACCUMULATION = 2, 2

project = ProjectConfiguration(project_dir=args.output_dir, logging_dir=os.path.join(args.output_dir, "logs"))
accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATION, log_with="tensorboard", project_config=project)
logger = get_logger(__name__, log_level="INFO")
logger.info(accelerator.state, main_process_only=False)
set_seed(0)

unet = UNet2DModel(
    sample_size=8,
    in_channels=1,
    out_channels=1,
    block_out_channels=(8,),
    down_block_types=("DownBlock2D",),
    up_block_types=("UpBlock2D",),
    layers_per_block=1,
    norm_num_groups=2,
    add_attention=False,
)
noising = DDPMScheduler(num_train_timesteps=20)
images = torch.tensor(load_digits().images[:48], dtype=torch.float32)[:, None] / 8 - 1
optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-2, eps=1e-4)
loader = DataLoader(images, batch_size=4)
steps_per_epoch = math.ceil(len(loader) / accelerator.num_processes / ACCUMULATION)
schedule = get_scheduler(
    "linear", optimizer, num_warmup_steps=0, num_training_steps=EPOCHS * steps_per_epoch * accelerator.num_processes
)
unet, optimizer, loader, schedule = accelerator.prepare(unet, optimizer, loader, schedule)
average = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=accelerator.unwrap_model(unet).config)


def save_hook(models, weights, folder):
    if accelerator.is_main_process:
        average.save_pretrained(os.path.join(folder, "unet_ema"))
        for model in models:
            model.save_pretrained(os.path.join(folder, "unet"))
            weights.pop()


def load_hook(models, folder):
    average.load_state_dict(EMAModel.from_pretrained(os.path.join(folder, "unet_ema"), UNet2DModel).state_dict())
    while models:
        model, saved = models.pop(), UNet2DModel.from_pretrained(folder, subfolder="unet")
        model.register_to_config(**saved.config)
        model.load_state_dict(saved.state_dict())


accelerator.register_save_state_pre_hook(save_hook)
accelerator.register_load_state_pre_hook(load_hook)
if accelerator.is_main_process:
    accelerator.init_trackers("diffusion", config={"epochs": EPOCHS})

step = 0
if args.resume_from_checkpoint:
    accelerator.load_state(args.resume_from_checkpoint)
    step = int(args.resume_from_checkpoint.rpartition("-")[2])

for epoch in range(step // steps_per_epoch, EPOCHS):
    set_seed(10 * epoch, device_specific=True)
    for clean in loader:
        with accelerator.accumulate(unet):
            noise, times = torch.randn_like(clean), torch.randint(20, (len(clean),), device=clean.device)
            loss = torch.nn.functional.mse_loss(unet(noising.add_noise(clean, noise, times), times).sample, noise)
            mean_loss = accelerator.gather(loss.repeat(len(clean))).mean()
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(unet.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            average.step(unet.parameters())
            step += 1
            accelerator.log({"loss": mean_loss.item(), "lr": schedule.get_last_lr()[0]}, step=step)
    if accelerator.is_main_process:  # As diffusers' examples do.
        accelerator.save_state(os.path.join(args.output_dir, f"checkpoint-{step}"))

accelerator.wait_for_everyone()
if accelerator.is_main_process:
    trained = accelerator.unwrap_model(unet)
    average.copy_to(trained.parameters())
    DDPMPipeline(trained, noising).save_pretrained(args.output_dir)
    accelerator.get_tracker("tensorboard", unwrap=True).add_images("digits", (images[:2] + 1) / 2, step)
accelerator.wait_for_everyone()
accelerator.end_training()
