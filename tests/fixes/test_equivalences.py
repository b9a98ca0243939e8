"""Each equivalence gives the values that the same code gives with it switched off."""

import pytest
import torch

from gpumagic.fixes.equivalences import EQUIVALENCES, switched_off
from gpumagic.fixes.patching import Patched
from gpumagic.libraries.generate import _IN_PARTS

pytestmark = [pytest.mark.slow, pytest.mark.libraries]
MLP = "model, x = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)), torch.randn(10, 8)"
GRADIENTS = "loss.backward()\nresult = [loss, *(each.grad for each in model.parameters())]"
PADDED = f"loss = F.cross_entropy(model(x), torch.tensor([1, 2, 3] + [-100] * 7))\n{GRADIENTS}"
LANGUAGE = """import transformers
config = transformers.{}(vocab_size=200, hidden_size=32, intermediate_size=64, num_hidden_layers=2, head_dim=16,
    num_attention_heads=2, num_key_value_heads=1)
model, ids = transformers.AutoModelForCausalLM.from_config(config), torch.randint(3, 200, (5, 120))
labels = ids.clone()
labels[0, 50:] = -100"""
LLAMA, GEMMA = LANGUAGE.format("LlamaConfig"), LANGUAGE.format("Gemma3TextConfig")
NEXT_TOKENS = f"loss = model(ids, labels=labels).loss\n{GRADIENTS}"
EXAMPLES = {
    "rows in pieces": (MLP, f"%recompute -q model --rows 3\n{PADDED}"),
    "a module or an optimizer's state on the CPU": (
        f"{MLP}\nadam = torch.optim.Adam(model.parameters())",
        f"%offload -q model[2]\n%offload -q adam\n{PADDED}\nadam.step()\nresult = [*model.parameters()]",
    ),
    "fused attention": (LLAMA, f'model.set_attn_implementation("sdpa")\n{NEXT_TOKENS}'),
    "attention without its weights": (
        "model, x = nn.MultiheadAttention(8, 2), torch.randn(5, 3, 8)",
        f"loss = model(x, x, x, need_weights=False)[0].square().sum()\n{GRADIENTS}",
    ),
    "one weight at a time": (
        MLP,
        f"{PADDED}\ntorch.optim.Adam(model.parameters(), foreach=False).step()\nresult = [*model.parameters()]",
    ),
    # A trainer passes the divisor.
    "the loss in pieces": (
        GEMMA,
        f"%recompute -q model.lm_head --logits 64\n{NEXT_TOKENS}\n"
        "result.append(model(ids, labels=labels, num_items_in_batch=7).loss)",
    ),
    "predictions gathered on the CPU": (
        f"{LLAMA}\nmodel.config.use_cache = False\nrows = [dict(input_ids=each, labels=each) for each in ids]",
        "args = transformers.TrainingArguments('out', report_to='none', per_device_eval_batch_size=1, "
        "eval_accumulation_steps=2)\n"
        "result = transformers.Trainer(model, args).predict(rows)[:2]",
    ),
    "prompts in parts": (
        f"{LLAMA}\n{_IN_PARTS}",
        "result = in_parts(model.generate, 2, 0)(ids, attention_mask=ids > 0, max_new_tokens=5, pad_token_id=0)",
    ),
    "images one at a time": (
        "import diffusers\nvae, x = diffusers.AutoencoderKL(), torch.randn(3, 4, 8, 8)",
        "vae.enable_slicing()\nresult = vae.decode(x).sample",
    ),
    "a line in pieces": (
        MLP,
        f"loss = gpumagic.chunked.rows(lambda a, b: (model(a) @ b).amax(1), x, x.T[:4], pieces=3).sum()\n{GRADIENTS}",
    ),
    "a sum in pieces": ("a, b = torch.randn(2, 50, 50)", "gpumagic.chunked.add_(a, b, alpha=2)\nresult = a"),
    "an operation in pieces": (
        "a, b = torch.randn(2, 50, 50)",
        "gpumagic.chunked.apply_(torch.Tensor.mul_, a, b)\nresult = a",
    ),
}
NEEDS = {"import transformers": "transformers", "import diffusers": "diffusers"}


@pytest.mark.parametrize("name", EQUIVALENCES)
def test_the_values_are_those_with_it_switched_off(nb, name):
    setup, code = EXAMPLES[name]
    for library in (each for line, each in NEEDS.items() if line in setup):
        pytest.importorskip(library)
    plain, results = switched_off(Patched(()), Patched(tuple(code.split("\n")))), []
    for cell in (code, plain.source):
        nb.run(f"torch.manual_seed(0)\n{setup}")
        nb.run(cell)
        results.append(nb.ns["result"])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
