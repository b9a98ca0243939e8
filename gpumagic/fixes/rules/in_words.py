"""Advice that no edit can carry out, and that is the same in every cell."""

WORDS = {
    "unregistered": (
        "Keep them in an `nn.ModuleList` or an `nn.ModuleDict`, and create the optimizer again. If they should not "
        "learn, freeze them."
    ),
    "made-in-forward": "Create that layer once, in `__init__`, and create the optimizer after the model.",
    "moved-parameter": (
        "Move the tensor before you wrap it, as in `nn.Parameter(tensor.cuda())`, or move the whole model."
    ),
    "replaced-layers": "Create the optimizer again, after the model is final.",
    "no-gradient": (
        "Check that its output is part of the loss, and that no `.detach()`, `.data`, `.item()` or `no_grad` lies "
        "between them. If it should not learn, freeze it."
    ),
    "zero-rate": "Give that group a learning rate above 0. If it should not learn, freeze it, which saves memory.",
    "rounded-away": "Keep the weights in float32 and use `torch.autocast`, or raise the learning rate.",
    "plain-tensor": "If they should, wrap each in `nn.Parameter`, and create the optimizer again.",
    "written": "If that is not meant, look for `load_state_dict`, `.data` or an in-place operation on them.",
    "reentrant": (
        "Pass `use_reentrant=False` to `checkpoint`. With transformers, call "
        '`gradient_checkpointing_enable({"use_reentrant": False})`.'
    ),
    "shared-weight": (
        "If only one of them should train, give it its own copy of the weight, as in "
        "`layer.weight = nn.Parameter(layer.weight.detach().clone())`. Then freeze the other, and create the optimizer."
    ),
    "private-pools": (
        "Delete the graphs and pools that you no longer use, or let graphs share one with `pool=`. With "
        '`torch.compile`, leave out `mode="reduce-overhead"`.'
    ),
    "cudnn-benchmark": (
        "Nothing needs to change, because cuDNN takes less when less is free. To see the peak without it, set "
        "`torch.backends.cudnn.benchmark = False`."
    ),
}
"""By the kind of cause."""
