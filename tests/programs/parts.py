"""The lines of code that programs are made of. In each table the first entry is the one that a failure shrinks to."""

OPTIMIZERS = {
    "SGD": "SGD({}, lr=0.1)",
    "AdamW": "AdamW({}, lr=0.03)",
    "SGD with momentum": "SGD({}, lr=0.05, momentum=0.9, dampening=0.1, weight_decay=0.01)",
    "Nesterov": "SGD({}, lr=0.05, momentum=0.8, nesterov=True)",
    "Adam": "Adam({}, lr=0.03, weight_decay=0.01)",
    "AMSGrad": "Adam({}, lr=0.03, betas=(0.8, 0.9), amsgrad=True)",
    "maximizing AdamW": "AdamW({}, lr=0.01, maximize=True)",
    "foreach AdamW": "AdamW({}, lr=0.03, foreach=True)",
    "AdamW with a tensor rate": "AdamW({}, lr=torch.tensor(0.03))",
    "Adagrad": "Adagrad({}, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.1)",
    "RMSprop": "RMSprop({}, lr=0.01, momentum=0.5, centered=True)",
    "NAdam": "NAdam({}, lr=0.03)",
    "LBFGS": "LBFGS({}, lr=0.1, max_iter=2)",
}

GROUPS = {
    "one": "{weights}",
    "biases apart": '[{{"params": {weights}[::2]}}, {{"params": {weights}[1::2], "lr": 0.02, "weight_decay": 0.0}}]',
    "reversed": "{weights}[::-1]",
    "named": '[(f"weight {{index}}", each) for index, each in enumerate({weights})]',
    "one listed twice": "{weights} + {weights}[:1]",
    "one left out": "{weights}[1:]",
    "one added later": "{weights}[1:]",
}

SCHEDULERS = {
    None: None,
    "exponential": "ExponentialLR({}, 0.95)",
    "steps": "StepLR({}, 3, 0.7)",
    "warm-up": "LambdaLR({}, lambda count: min(1, (count + 1) / 8))",
    "cosine": "CosineAnnealingLR({}, 200)",
    "plateau": "ReduceLROnPlateau({}, factor=0.5, patience=0, threshold=0.2)",
}

# The script's `step` counts the finished steps, so that a resumed run does the same as an unbroken one.
TIMES = ("step == 3", "True", "step == 0", "step == 1", "step >= 2", "step % 2 == 1", "step % 3 == 0")

# These run after the optimizers have stepped. `weight` is one matrix, and `optimizer` is the one that trains it.
AFTER_STEP = {
    "weight layout": "weight.data = weight.data.t().contiguous().t()",
    "weight and gradient layout": (
        "weight.data = weight.data.t().contiguous().t()\n"
        "if weight.grad is not None:\n    weight.grad = weight.grad.t().contiguous().t()"
    ),
    "contiguous weight": "weight.data = weight.data.contiguous()",
    "weight with gaps": "weight.data = weight.data.repeat_interleave(2, 1)[:, ::2]",
    "new weight data": "for each in weights:\n    each.data = each.data * 0.9",
    "one vector": "nn.utils.vector_to_parameters(torch.cat([each.data.flatten() for each in weights]), weights)",
    "clamped weights": "for each in weights:\n    each.data.clamp_(-0.4, 0.4)",
    "gradient for the next step": "weight.grad = 0.1 * weight.detach()",
    "weight noise": "weight.data.add_(0.02 * randn(weight.shape))",
    "reloaded weights": "layers.load_state_dict({name: 0.9 * each for name, each in layers.state_dict().items()})",
    "one state dropped": "optimizer.state.pop(weight, None)",
    "state cleared": "optimizer.state.clear()",
    "state replaced": "optimizer.state = collections.defaultdict(dict)",
    "moments halved": "for state, name in moments(optimizer):\n    state[name].mul_(0.5)",
    "moments zeroed": "for state, name in moments(optimizer):\n    state[name] = torch.zeros(state[name].shape)",
    "moment layout": "for state, name in moments(optimizer):\n    state[name] = state[name].t().contiguous().t()",
    "counts reset": "for state in optimizer.state.values():\n    state.get('step', torch.ones(())).zero_()",
    "state reloaded": "optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))",
    "state reloaded in place": "optimizer.load_state_dict(optimizer.state_dict())",
    "integer counts loaded": (
        "saved = copy.deepcopy(optimizer.state_dict())\n"
        "for state in saved['state'].values():\n"
        "    state.update({'step': int(state['step'])} if 'step' in state else {})\n"
        "optimizer.load_state_dict(saved)"
    ),
    "rate by hand": "for group in optimizer.param_groups:\n    group['lr'] = group['lr'] * 0.8",
    "decay by hand": "optimizer.param_groups[0]['weight_decay'] = 0.05",
    "momentum by hand": "if 'momentum' in optimizer.defaults:\n    optimizer.param_groups[0]['momentum'] = 0.5",
}
RESET_STATE = {"one state dropped", "state cleared", "state replaced", "moments zeroed"}

# These run when a step's gradients are complete. The script spells out `trained`: the weights that have one.
BEFORE_STEP = {
    "clipped norm": "accelerator.clip_grad_norm_(weights, 0.3)",
    "clipped values": "accelerator.clip_grad_value_(weights, 0.05)",
    "clipped by torch": "nn.utils.clip_grad_norm_(weights, 0.3)",
    "gradient noise": "for each in trained:\n    each.grad.add_(0.05 * randn(each.shape))",
    "new gradients": "for each in trained:\n    each.grad = each.grad * 0.5",
    "new gradient data": "for each in trained:\n    each.grad.data = each.grad.data + 0.01 * each.data",
    "gradient layout": "for each in trained:\n    each.grad = each.grad.t().contiguous().t()",
    "expanded gradient": "for each in trained[:1]:\n    each.grad = each.grad.mean().expand(each.shape).clone()",
    "gradient dropped": "weight.grad = None",
    "gradients kept": (
        "for index, each in enumerate(weights):\n"
        "    if each.grad is not None:\n"
        "        each.grad.add_(0.5 * notes.get(index, 0))\n"
        "        notes[index] = each.grad"
    ),
    "gradient views kept": (
        "for index, each in enumerate(weights):\n"
        "    if each.grad is not None:\n"
        "        each.grad.add_(0.5 * notes.get(-1 - index, 0))\n"
        "        notes[-1 - index] = each.grad.detach()[:1]"
    ),
}
NOISE = {"weight noise", "gradient noise"}
KEEP_GRADIENTS = {"gradients kept", "gradient views kept"}

# The forms in GUARDED stand under `if accelerator.sync_gradients`.
ZERO_GRAD = {
    "after step": "{optimizer}.zero_grad()",
    "in place": "{optimizer}.zero_grad(set_to_none=False)",
    "by hand": "for each in {weights}:\n    each.grad = None",
    "by the model": "layers.zero_grad()",
    "by the model, at each batch": "layers.zero_grad()",
    "before backward": "{optimizer}.zero_grad()",
    "halved instead": "for each in {weights}:\n    if each.grad is not None:\n        each.grad.mul_(0.5)",
}
GUARDED = {"by hand", "by the model", "halved instead"}

# A and B are the loaders. Each entry has the headers of one or two loops.
LOOPS = {
    "plain": ["for batch in A:"],
    "zip": ["for batch, other in zip(A, B):"],
    "one after the other": ["for batch in A:", "for batch in B:"],
    "chain": ["for batch in itertools.chain(A, B):"],
    "twice": ["for batch in A:", "for batch in A:"],
    "slice": ["for batch in itertools.islice(A, 4 - notes.get('batches', 0)):"],
    "break": ["for batch in A:\n    if step >= 2 * (epoch + 1):\n        break"],
    "endless": ["for batch in endless(A):\n    if step >= 7:\n        break"],
    "zip with an endless one": ["for batch, other in zip(A, others):"],
    "cycle": ["for batch in itertools.cycle(A):\n    if step >= 7:\n        break"],
    "zip with a cycle": ["for batch, other in zip(A, itertools.cycle(B)):"],
    "prefetch": ["for batch in prefetched(A):"],
    "list": ["for batch in list(A):"],
    "first batches": ["while step < 5:\n    batch = next(iter(A))"],
}
WITHOUT_EPOCHS = {"endless", "cycle", "first batches"}
# These count the batches of one rank, so the script itself depends on the number of ranks.
COUNT_OWN_BATCHES = {"slice", "first batches"}
# These train on a batch other than the one that its loader gave last.
HOLD_BATCHES = {"cycle", "zip with a cycle", "prefetch", "list"}

BETWEEN_EPOCHS = {
    None: "",
    "rate by hand": AFTER_STEP["rate by hand"],
    "clamped weights": AFTER_STEP["clamped weights"],
    "weight noise": AFTER_STEP["weight noise"],
}

# A script gets those that it uses.
HELPERS = {
    "Notes": """
class Notes(dict):
    def state_dict(self):
        return dict(self)

    def load_state_dict(self, state):
        self.update(state)
""",
    "Stream": """
class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)
""",
    "moments": """
def moments(optimizer):
    states = optimizer.state.values()
    return [(state, name) for state in states for name in state if getattr(state[name], "ndim", 0)]
""",
    "endless": """
def endless(loader):
    while True:
        yield from loader
""",
    "prefetched": """
def prefetched(loader):
    batches = iter(loader)
    upcoming = next(batches, None)
    while upcoming is not None:
        batch, upcoming = upcoming, next(batches, None)
        yield batch
""",
}
