"""Single operators at a realistic size: lines of our own, and PyTorch's samples of operators and modules, enlarged."""

import functools
import math
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

ELEMENTS = 1 << 20
# The stand-in GPUs have no cuSOLVER, cuFFT, cuSPARSE or run-time compiler, and compute no values.
UNCOVERED = "linalg fft stft sparse jiterator svd qr lu cholesky pinv logdet pca_ orm triangular_s matrix_exp eig det"
NEED_VALUES = "nonzero argwhere unique masked_select bincount combinations item equal allclose ctc_"


def is_comparable(name):
    words = name.replace("(", ".").split(".")
    return not any(word.startswith(tuple(f"{UNCOVERED} {NEED_VALUES}".split())) for word in words)


def lines():
    found = Path(__file__).with_name("lines.txt").read_text().splitlines()[1:]
    return {line: functools.partial(_line, line) for line in found}


def _line(line):
    x = torch.empty(2048, 2048, device="cuda", requires_grad=True)
    names = {"x": x, "v": x.view(16, 64, 64, 64), "i": torch.zeros(2048, dtype=torch.long).cuda(), "M": nn.Module.cuda}
    return lambda: eval(line, {"torch": torch, "F": F, "nn": nn, **names})


def pytorch_samples():
    """The first, middle and last of each operator's samples that have a matrix, and the first two of each module's."""
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    found = {}
    for info in (each for each in op_db if each.supports_dtype(torch.float32, "cuda")):
        samples = _listed(info.sample_inputs, "cpu", torch.float32, requires_grad=False)
        samples = [each for each in samples if _rank((each.input, each.args)) >= 2]
        for at in dict.fromkeys([0, len(samples) // 2, len(samples) - 1]) if samples else ():
            given = ((samples[at].input, *samples[at].args), samples[at].kwargs)
            found[f"{info.full_name}#{at}"] = functools.partial(_sample, info.op, given, info.supports_autograd, False)
    for info in module_db:
        samples = _listed(info.module_inputs_func, info, "cpu", torch.float32, requires_grad=False, training=True)
        for at, each in enumerate([each for each in samples if each.forward_input and "no_batch" not in each.desc][:2]):
            make = functools.partial(info.module_cls, *each.constructor_input.args, **each.constructor_input.kwargs)
            given = (each.forward_input.args, each.forward_input.kwargs)
            found[f"{info.name}#module{at}"] = functools.partial(_sample, make, given, True, True)
    return found


def _listed(make, *args, **kwargs):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return list(make(*args, **kwargs))
        except Exception:
            return []


def _rank(values):
    return max((each.dim() for each in tree_leaves(values) if torch.is_tensor(each) and each.numel() > 1), default=0)


def _sample(function, given, has_gradient, is_module):
    """An operator's tensors grow alike in every dimension, and a module's grow in the first."""
    rank = max(1, _rank(given))
    largest = max((each.numel() for each in tree_leaves(given) if torch.is_tensor(each)), default=1)
    factor = math.ceil((ELEMENTS / max(1, largest)) ** (1 if is_module else 1 / rank))

    def enlarged(tensor):
        times = [factor if length > 1 and (at == 0 or not is_module) else 1 for at, length in enumerate(tensor.shape)]
        tensor = (tensor.detach().repeat(times) if times else tensor.detach()).cuda()
        return tensor.requires_grad_(has_gradient and tensor.is_floating_point() and tensor.dim() > 0)

    args, kwargs = tree_map_only(torch.Tensor, enlarged, given)
    kwargs = {name: "cuda" if name == "device" else value for name, value in kwargs.items()}
    return functools.partial(function().cuda() if is_module else function, *args, **kwargs)


def run(call):
    """Forward, and then backward from the sum of what has a gradient."""
    outputs = [each for each in tree_leaves(call()) if torch.is_tensor(each) and each.requires_grad]
    if outputs:
        sum((each.abs() if each.is_complex() else each).sum() for each in outputs).backward()
