"""Pretrained models, PEFT and the trainers."""

import pytest
import torch

from tests.notebook import problems

pytestmark = [pytest.mark.slow, pytest.mark.libraries]
PRETRAINED = {
    "microsoft/resnet-50": (
        "AutoModelForImageClassification",
        "torch.ones(2, 3, 64, 64)",
        "torch.zeros(2).long()",
        "resnet.encoder",
    ),
    "distilbert/distilgpt2": (
        "AutoModelForCausalLM",
        "torch.zeros(2, 16).long()",
        "torch.zeros(2, 16).long()",
        "transformer.h[0]",
    ),
}
TINY = """
import transformers
config = transformers.GPT2Config(vocab_size=99, n_positions=16, n_embd=32, n_layer=3, n_head=2)
model = transformers.GPT2LMHeadModel(config)
tokens = torch.randint(99, (8, 16))
"""


@pytest.fixture(autouse=True)
def _needs_transformers():
    pytest.importorskip("transformers")


@pytest.mark.parametrize("name", PRETRAINED)
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpus(count=2))])
def test_pretrained_models(nb, name, place):
    kind, inputs, labels, part = PRETRAINED[name]
    nb.run(f"import transformers\nmodel = transformers.{kind}.from_pretrained({name!r}).train().to({place!r})")
    nb.run("model.config.use_cache = False" + ("\nmodel = nn.DataParallel(model)" if place != "cpu" else ""))
    nb.run(f"x, y = {inputs}.to({place!r}), {labels}.to({place!r})\noptimizer = torch.optim.AdamW(model.parameters())")
    report = nb.measure(
        "for _ in range(3):\n    model(x, labels=y).loss.mean().backward()\n    optimizer.step()\n    "
        "optimizer.zero_grad()"
    )
    device, weights = report["devices"][place], sum(weight.nbytes for weight in nb.ns["model"].parameters())
    assert not problems(report)
    assert device["at_peak"]["optimizer"] == pytest.approx(2 * weights, rel=0.05)  # A GPU rounds blocks up.
    assert device["at_peak"]["parameters"] == pytest.approx(weights, rel=0.03)
    assert f"model{'.module' * (place != 'cpu')}.{part}" in [module["path"] for module in device["modules"]]
    assert place == "cpu" or [report["devices"][f"cuda:{n}"]["peak"] for n in (0, 1)] == list(
        map(torch.cuda.max_memory_allocated, (0, 1))
    )


@pytest.mark.fresh_imports
def test_a_trainer_that_saves_checkpoints_can_be_simulated(warm_child, nb, tmp_path):
    code = """
    import transformers
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(n_layers=1))
    rows = [{"input_ids": torch.ones(16, dtype=torch.long), "labels": 0}] * 32
    settings = transformers.TrainingArguments("runs", num_train_epochs=1, save_steps=2, save_total_limit=1, fp16=True)
    transformers.Trainer(model, settings, train_dataset=rows).train()
    """
    assert nb.measure(code, "--on T4 --time-limit 200")["steps"] == 4
    assert not (tmp_path / "runs").exists()


def test_a_lora_base_stays_frozen_and_its_wrappers_are_optional(nb):
    nb.run(
        TINY
        + (
            "import peft\nmodel = peft.get_peft_model(model, peft.LoraConfig(target_modules=['c_attn'], "
            "fan_in_fan_out=True))"
        )
    )
    flags = [weight.requires_grad for weight in nb.ns["model"].parameters()]
    nb.run("%freeze -v change model.transformer.h[:2]")
    assert "`model.base_model.model.transformer.h[0:2]`" in repr(nb.ns["change"])
    assert "lora_A" in nb.text()
    nb.run("%unfreeze model.transformer\n%unfreeze model.transformer")
    assert [weight.requires_grad for weight in nb.ns["model"].parameters()] == flags


def test_recomputing_and_reentrant_checkpointing_in_transformers(nb):
    nb.run(
        TINY
        + (
            "def gradient():\n    torch.manual_seed(0); model.zero_grad(); model(tokens, "
            "labels=tokens).loss.backward()\n    return model.transformer.wpe.weight.grad"
        )
    )
    plain = nb.value("gradient()")
    nb.run("%recompute model.transformer.h")
    assert torch.equal(nb.value("gradient()"), plain)
    nb.run("model.gradient_checkpointing_enable({'use_reentrant': True})\nvars(model).pop('_require_grads_hook', None)")
    nb.run("%freeze -q -v change model.transformer.wte")
    assert "reentrant" in " ".join(nb.ns["change"].warnings)


@pytest.mark.parametrize(
    ("setup", "cell", "path"),
    [
        (
            "arguments = transformers.TrainingArguments('out', max_steps=6, per_device_train_batch_size=4, "
            "use_cpu=True, report_to=[], save_strategy='no', gradient_accumulation_steps=2)\ntrainer = "
            "transformers.Trainer(model, arguments, train_dataset=[{'input_ids': t, 'labels': t} for t in tokens])",
            "trainer.train()",
            "model.transformer.h[0]",
        ),
        (
            "import lightning\nclass Task(lightning.LightningModule):\n"
            "    def training_step(self, batch): return self.net(batch, labels=batch).loss\n"
            "    def configure_optimizers(self): return torch.optim.AdamW(self.parameters())\n"
            "task = Task()\ntask.net = model\ndel model\n"
            "trainer = lightning.Trainer(max_steps=6, accelerator='cpu', logger=False, enable_checkpointing=False)",
            "trainer.fit(task, torch.utils.data.DataLoader(tokens, 4))",
            "task.net.transformer.h[0]",
        ),
    ],
    ids=["transformers", "lightning"],
)
def test_trainers(nb, setup, cell, path):
    pytest.importorskip("lightning" if "lightning" in setup else "accelerate")
    nb.run(TINY + setup)
    report = nb.measure(cell)
    cpu = report["devices"]["cpu"]
    assert (report["steps"], problems(report)) == (6, [])
    assert cpu["fullest_seen"]["parts"]["optimizer"] >= 2 * cpu["fullest_seen"]["parts"]["parameters"] > 0
    assert path in [module["path"] for module in cpu["modules"]]
