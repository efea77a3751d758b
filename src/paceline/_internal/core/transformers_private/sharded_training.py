"""The methods of `Trainer` whose work depends on how the weights are laid out."""

# `(trainer, model)`, in late 5.x releases. If it says yes, Trainer clips the gradients without the Accelerator.
HAS_SEVERAL_MESHES = "_has_mixed_mesh_grads"
