"""The methods of `Trainer` that save a checkpoint, in transformers 4.46 to 5."""

# `(trainer, model, trial)` runs on every rank. It writes `checkpoint-N` into the folder that OUTPUT_DIR gives, and then
# calls PUSH and ROTATE.
SAVE_CHECKPOINT = "_save_checkpoint"
# `(trainer, trial)`
OUTPUT_DIR = "_get_output_dir"
# `(trainer, checkpoint_folder)`
PUSH = "_push_from_checkpoint"
# `(trainer, use_mtime, output_dir)`. From version 5 on, `trainer_utils.rotate_checkpoints` does this.
ROTATE = "_rotate_checkpoints"
# `(trainer, output_dir, ...)`. These write a checkpoint's tensors.
WRITERS = ("save_model", "_save", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
# `(trainer, tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, ...)` runs after each step and each epoch.
AFTER_STEP = "_maybe_log_save_evaluate"
# `(trainer, ...)`. AFTER_STEP calls the first of these, and each calls the next.
EVALUATORS = ("_evaluate", "evaluate", "evaluation_loop")
# `(trainer, checkpoint)`
LOAD_RANDOM_STATE = "_load_rng_state"
# `(trainer, resume_from_checkpoint, model=None)`. It comes before `prepare`, except under FSDP. ZeRO does without it.
LOAD_MODEL = "_load_from_checkpoint"
# `(trainer)`
LOAD_BEST_MODEL = "_load_best_model"
