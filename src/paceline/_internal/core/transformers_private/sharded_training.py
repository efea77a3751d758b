"""The methods of `Trainer` whose work depends on how the weights are laid out."""

# `(trainer, resume_from_checkpoint, model=None)` runs on every rank: after `prepare` under FSDP, and otherwise before.
LOAD_WEIGHTS = "_load_from_checkpoint"
# `(trainer, model)`, in late 5.x releases. If it says yes, Trainer clips the gradients without the Accelerator.
HAS_SEVERAL_MESHES = "_has_mixed_mesh_grads"
