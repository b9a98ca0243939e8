"""Advice in a library's own terms. Each test pays for importing its library, so each checks several things."""

import pytest
import torch

from gpumagic.libraries.generate import _IN_PARTS
from gpumagic.libraries.trainer import _adds_losses_up
from tests.casebook import fixed_cells
from tests.notebook import findings, problems

pytestmark = [pytest.mark.slow, pytest.mark.libraries]
LLAMA = """
import transformers
def llama(**sizes):
    sizes = dict(vocab_size=200, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2) | sizes
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
def trainer_for(model, count, length, **settings):
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(200, (count, length))]
    settings = dict(save_strategy="no", report_to="none", disable_tqdm=True, dataloader_pin_memory=False) | settings
    return transformers.Trainer(model, transformers.TrainingArguments("out", **settings), train_dataset=rows, eval_dataset=rows)
"""
TASK = """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(256, 2048), nn.Linear(2048, 1)
        self.spreads = []
    def forward(self, x):
        return self.body(x)
    def training_step(self, x):
        loss = self.head(self(x).tanh()).square().mean()
        if KEEPS:
            self.spreads.append(self(x).tanh().std())
        return loss
    def configure_optimizers(self):
        optimizer = torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}]
def make(**settings):
    return lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False, **settings)
loader, KEEPS = torch.utils.data.DataLoader(torch.randn(4096, 256), 256), False
"""


def first_fix(nb, cell, raises="OutOfMemoryError"):
    finding = nb.measure(cell, raises=raises)["findings"][0]
    assert finding["changes"], finding
    return f"{finding['message']} {finding['fix']}", fixed_cells(nb, [cell], finding["changes"][0])[0]


def test_transformers_on_the_cpu(nb):
    pytest.importorskip("accelerate")
    nb.run(f"{LLAMA}\n{_IN_PARTS}\nmodel, ids = llama(), torch.randint(3, 200, (5, 120))")
    nb.run("labels = ids.clone(); labels[0, 50:] = -100")
    gradient = "model.zero_grad(), model(ids, labels=labels).loss.backward(), model.lm_head.weight.grad"
    plain = nb.value(gradient)[2]
    nb.run("%recompute -q model.lm_head --logits 64")
    torch.testing.assert_close(nb.value(gradient)[2], plain)
    given = "(ids, attention_mask=torch.ones_like(ids), max_new_tokens=5, do_sample=False, pad_token_id=0)"
    assert torch.equal(nb.value(f"in_parts(model.generate, 2, 0){given}"), nb.value(f"model.generate{given}"))

    # A schedule gives what the same steps give with an optimizer that has had every weight from the start.
    weights = []
    for prepare in ("", "trainer.create_optimizer()"):
        nb.run(
            "torch.manual_seed(0)\nmodel = llama()\ntrainer = trainer_for(model, 16, 8, max_steps=6, "
            "use_cpu=True, weight_decay=0.1, learning_rate=0.01)"
        )
        nb.run(f"{prepare}\n%freeze -q model.model --for 3\nstart = model.model.norm.weight.clone()\ntrainer.train();")
        assert not nb.value("torch.equal(start, model.model.norm.weight)")
        weights.append(nb.value("model.state_dict(), trainer.optimizer.state_dict()['param_groups']"))
    torch.testing.assert_close(weights[0][0], weights[1][0])
    assert weights[0][1] == weights[1][1]

    nb.run("model = llama()\n%freeze -q model.model\ntrainer = trainer_for(model, 8, 8, max_steps=1, use_cpu=True)")
    assert "does not exist yet" in nb.refusal("%unfreeze model.model --optimizer trainer.optimizer")
    nb.run("trainer.train()\n%unfreeze -q model.model --optimizer trainer.optimizer")
    assert nb.value("sum(len(each['params']) for each in trainer.optimizer.param_groups) == len([*model.parameters()])")

    nb.run(
        "trainer = trainer_for(llama(), 64, 64, max_steps=4, eval_strategy='steps', eval_steps=4, "
        "use_cpu=True, per_device_train_batch_size=1, per_device_eval_batch_size=64)"
    )
    assert nb.measure("trainer.train()")["devices"]["cpu"]["peak_step"] is None
    assert "in evaluation after step 4" in repr(nb.ns["measured"]).partition("\n")[0]


@pytest.mark.gpus("2GiB")
def test_transformers_on_a_gpu(nb):
    pytest.importorskip("bitsandbytes")
    nb.run(LLAMA)
    arguments = (
        "args = transformers.TrainingArguments('out', 1, max_steps=2, save_strategy='no', "
        "dataloader_pin_memory=False{})\n"
    )
    train = "transformers.Trainer(model, args, train_dataset=rows).train();"
    rows = "\nrows = [dict(input_ids=ids, labels=ids) for ids in torch.randint(200, (2, {}))]"

    nb.run(
        "with torch.device('cuda'): model = llama(hidden_size=1536, intermediate_size=6144, num_hidden_layers=3)"
        + rows.format(16)
    )
    words, cell = first_fix(nb, arguments.format("") + train)
    assert 'optim="adamw_bnb_8bit"' in words and "no batch size helps" in words
    nb.run(f"%gpufree -q\n{cell}\ndel model\n%gpufree -q")

    nb.run(
        "with torch.device('meta'): model = llama(hidden_size=4096, intermediate_size=16384)\nmodel.to_empty(device='cpu');"
    )
    finding = nb.measure(arguments.format("") + train, raises="OutOfMemoryError")["findings"][0]
    assert "with QLoRA about" in finding["fix"]  # The trainer fails as it moves the model.
    nb.run("del model\n%gpufree -q")

    # With one row and checkpointing already on, what is left is the loss, and then the length.
    nb.run("model = llama(vocab_size=64_000).cuda().bfloat16()" + rows.format(2560))
    words, cell = first_fix(nb, arguments.format(", gradient_checkpointing=True") + train)
    assert "model.lm_head --logits" in words and not any(each in words for each in ("checkpointing=", "batch_size"))
    nb.run(f"%gpufree -q\n{cell}\ndel model\n%gpufree -q")

    nb.run(
        "with torch.device('cuda'): model = llama(hidden_size=1024, num_attention_heads=8, "
        "num_hidden_layers=8, eos_token_id=None).half()"
    )
    generate = "model.generate(torch.ones({}, 16).long(), max_new_tokens={}, pad_token_id=0);"
    words, _ = first_fix(nb, generate.format(1024, 48))
    assert "in generation" in words and not findings(nb.ns["measured"].to_dict(), "tensors-retained")
    prompts, tokens = (
        int(words.partition(each)[2].split()[0].strip("`")) for each in ("room for about ", "about `max_new_tokens=")
    )
    assert prompts > 400
    for sizes in ((prompts, 48), (1024, tokens)):
        nb.run("%gpufree -q")
        assert not problems(nb.measure(generate.format(*sizes)))


def test_lightning(nb):
    pytest.importorskip("lightning")
    nb.run(
        TASK
        + "task, trainer = Task(), make(max_steps=4)\nstart = task.body.weight.clone()\n%freeze -q task.body --for 2"
    )
    nb.run("trainer.fit(task, loader)")
    assert not nb.value("torch.equal(start, task.body.weight)")
    assert nb.value("[(len(each['params']), each['lr']) for each in trainer.optimizers[0].param_groups]") == [
        (4, 0.1 / 16)
    ]
    for path in ("trainer.optimizers", "trainer.optimizers[0]", "task.optimizers()"):
        nb.run("task, trainer = Task(), make(max_steps=1)\n%freeze -q task.body\ntrainer.fit(task, loader)")
        nb.run(f"%unfreeze -q task.body --optimizer {path}")
        assert nb.value("len(trainer.optimizers[0].param_groups[0]['params'])") == 4

    words, cell = first_fix(nb, "trainer.predict(task, loader);", None)
    assert "return_predictions=False" in words and "in prediction" in repr(nb.ns["measured"])
    assert not findings(nb.measure(cell), "tensors-retained")

    nb.run("KEEPS, task, trainer = True, Task(), make(max_steps=12)\n%gpufree -q")
    words, cell = first_fix(nb, "trainer.fit(task, loader)", None)
    assert "on_epoch=True" in words and "`self.spreads.clear()`" in words and ("no_grad" in cell or "detach" in cell)


def test_torchmetrics(nb):
    pytest.importorskip("torchmetrics")
    nb.run("import torchmetrics\nscores, targets = torch.rand(2**15), torch.randint(2, (2**15,))")
    nb.run("metric = torchmetrics.AUROC(task='binary')")
    updates = "for step in range(6):\n        metric.update(scores.clone(), targets.clone())"
    words, cell = first_fix(nb, f"for epoch in range(4):\n    {updates}\n    result = metric.compute()", None)
    assert "`metric.reset()` after line 5" in words
    nb.run(f"{cell}\nassert metric.update_count == 0")
    words, cell = first_fix(nb, "metric = torchmetrics.AUROC(task='binary')\n" + updates.replace("    ", "", 1), None)
    assert "thresholds=200" in words and "compute_on_cpu" not in words
    assert not findings(nb.measure(cell), "tensors-retained")


@pytest.mark.gpus("1GiB")
def test_diffusers(nb):
    pytest.importorskip("diffusers")
    nb.run("""
    import diffusers
    def unet(width):
        blocks = dict(down_block_types=["DownBlock2D"] * 2, up_block_types=["UpBlock2D"] * 2, add_attention=False)
        return diffusers.UNet2DModel(64, block_out_channels=[width, width], **blocks)
    model = unet(64).cuda()
    """)
    cell = "model(torch.empty(20, 3, 64, 64, device='cuda'), 1).sample.mean().backward()"
    words, cell = first_fix(nb, cell)
    assert "model.enable_gradient_checkpointing()" in words
    nb.run(f"{cell}\ndel model\n%gpufree -q")
    nb.run("""
    vae = diffusers.AutoencoderKL(block_out_channels=[960], latent_channels=3, sample_size=16, mid_block_add_attention=False)
    pipe = diffusers.LDMPipeline(vae, unet(576), diffusers.DDIMScheduler())
    pipe.model_cpu_offload_seq = "unet->vqvae"
    del vae
    """)
    words, cell = first_fix(nb, "pipe.to('cuda');")
    assert "pipe.enable_model_cpu_offload()" in words and "pipe.to(" not in cell
    assert nb.measure(f"{cell}\npipe.unet(torch.empty(1, 3, 8, 8), 1);")["devices"]["cuda:0"]["peak"]


@pytest.mark.gpus("1GiB")
@pytest.mark.parametrize(
    "compile_it", ["model = torch.compile(model, backend='aot_eager')", "model.compile(backend='aot_eager')"]
)
def test_a_failure_in_a_compiled_model_names_the_model(nb, compile_it):
    nb.run(f"model = nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(8)]).cuda()\n{compile_it}")
    report = nb.measure("model(torch.empty(40_000, 1024, device='cuda')).sum().backward()", raises="OutOfMemoryError")
    assert "forward of `model`" in report["findings"][0]["message"]


def test_a_head_that_peft_froze_is_named_until_the_advice_is_followed(nb):
    pytest.importorskip("peft")
    nb.run(f"{LLAMA}import peft\nconfig = llama(pad_token_id=0).config\nids = torch.randint(200, (2, 8))")
    cell = """
    lora = peft.LoraConfig(target_modules=["q_proj"], {})
    model = peft.get_peft_model(transformers.LlamaForSequenceClassification(config), lora)
    optimizer = torch.optim.SGD(model.parameters())
    model(ids, labels=torch.tensor([0, 1])).loss.backward()
    optimizer.step()
    """
    (found,) = findings(nb.measure(cell.format("")), "not-trained")
    assert found["severity"] == "note" and "`score` did not train" in found["message"]
    assert not findings(nb.measure(cell.format(found["fix"].split("`")[1])), "not-trained")
    assert not findings(nb.measure(cell.format("task_type='SEQ_CLS'")), "not-trained")


@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "LlamaForCausalLM"])
def test_accumulation_under_a_trainer_keeps_the_size_of_the_gradients(nb, kind):
    pytest.importorskip("accelerate")
    nb.run(f"""
    import copy, transformers
    kind = transformers.{kind}
    sizes = dict(vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    first = kind(kind.config_class(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))
    rows = [dict(input_ids=ids, labels=ids if first.can_generate() else 1) for ids in torch.randint(1, 50, (8, 12))]
    def make(batch, steps):
        settings = dict(gradient_accumulation_steps=steps, max_steps=1, logging_steps=1, save_strategy="no", use_cpu=True)
        args = transformers.TrainingArguments("out", per_device_train_batch_size=batch, report_to="none", **settings)
        return transformers.Trainer(copy.deepcopy(first), args, train_dataset=rows)
    whole, parts = make(8, 1), make(2, 4)
    """)
    if _adds_losses_up(nb.ns["parts"]):
        nb.ns["parts"].model_accepts_loss_kwargs = False
    nb.run("whole.train(), parts.train();")
    whole, parts = (nb.ns[each].state.log_history[0]["grad_norm"] for each in ("whole", "parts"))
    assert parts == pytest.approx(whole, rel=1e-3)
