"""Simulations of libraries, against the same cell on stand-in GPUs where that can run."""

import importlib.util

import pytest

from tests.libraries.test_settings import LLAMA

pytestmark = [pytest.mark.slow, pytest.mark.libraries, pytest.mark.usefixtures("warm_child")]
SAME_GPU = "--on 4GiB --context 300MiB"
SMALL = "llama(vocab_size=8000, hidden_size=512, intermediate_size=2048, num_attention_heads=8, num_hidden_layers=4)"


def peak(report):
    return report["devices"]["cuda:0"]["peak"]


@pytest.fixture(autouse=True)
def _needs_the_libraries():
    if not all(map(importlib.util.find_spec, ("trl", "peft", "bitsandbytes", "lightning", "torchvision"))):
        pytest.skip("the libraries are not installed")


def test_a_trainer_from_an_earlier_cell_finds_one_long_row_and_reaches_its_evaluation(nb):
    nb.run(LLAMA)
    nb.run("""
    rows = [[5] * (2048 if at == 7777 else 16) for at in range(10_000)]
    def collate(batch):
        ids = torch.tensor([row + [0] * (max(map(len, batch)) - len(row)) for row in batch])
        return {"input_ids": ids, "labels": ids}
    args = transformers.TrainingArguments("out", 50, 30, save_strategy="no", eval_strategy="steps", eval_steps=5000, per_device_eval_batch_size=200)
    trainer = transformers.Trainer(llama(vocab_size=4000), args, collate, rows, rows[7000:9000])
    """)
    report = nb.measure("trainer.train()", "--on T4 --time-limit 200")
    assert (nb.ns["measured"].fits, report["steps"]) == (True, 6000) and "first repeated" in " ".join(report["notices"])
    assert "evaluation after step 5,000" in repr(nb.ns["measured"]) and peak(report) > 2 * 200 * 2048 * 4000 * 4


def test_lightning_skips_its_repeated_steps(nb):
    nb.run("""
    import lightning
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(*[nn.Linear(8, 8) for _ in range(12)], nn.Linear(8, 2**16))
        def training_step(self, x): return self.net(x).mean()
        def validation_step(self, x): self.log("loss", self.net(x).mean(), batch_size=1)
        def configure_optimizers(self): return torch.optim.Adam(self.parameters())
    def loader(long):
        return torch.utils.data.DataLoader([1] * 400 + [long], 2, collate_fn=lambda rows: torch.ones(max(rows), 8))
    """)
    report = nb.measure(
        "lightning.Trainer(max_epochs=2).fit(Task(), loader(2), loader(4096))", "--on T4 --time-limit 200"
    )
    assert (nb.ns["measured"].fits, report["steps"]) == (True, 402)
    assert peak(report) == pytest.approx(2**30, rel=0.03) and "training steps" in " ".join(report["notices"])


@pytest.mark.gpus("4GiB")
def test_generation_reaches_its_last_token(nb):
    nb.run(f"{LLAMA}\nmodel = {SMALL}.half().cuda()")
    cell = (
        "ids = torch.ones(256, 8, dtype=torch.long){}\nout = model.generate(ids, "
        "attention_mask=torch.ones_like(ids), max_new_tokens=300)"
    )
    predicted = nb.measure(cell.format(".cuda()") + "\nassert out.shape == (256, 308)", SAME_GPU)
    assert nb.ns["measured"].fits and "generated tokens" in " ".join(predicted["notices"])
    assert peak(predicted) == pytest.approx(peak(nb.measure(cell.format(""))), rel=0.03)


@pytest.mark.gpus("4GiB")
def test_quantised_training_matches_the_stand_in_gpus(nb):
    nb.run(f"{LLAMA}\nimport bitsandbytes, peft\n{SMALL}.save_pretrained('small')")
    cell = """
    for bits, adam in ((4, "PagedAdamW8bit" if PAGED else "AdamW8bit"), (8, "AdamW8bit")):
        model = optimizer = None
        gc.collect()  # Or chance decides whether the last model counts.
        torch.cuda.reset_peak_memory_stats()
        quantised = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_use_double_quant=True)
        model = transformers.AutoModelForCausalLM.from_pretrained("small", quantization_config=quantised, device_map="auto")
        model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), peft.LoraConfig(target_modules="all-linear"))
        optimizer = getattr(bitsandbytes.optim, adam)([each for each in model.train().parameters() if each.requires_grad])
        for step in range(2):
            ids = torch.ones(4, 256, dtype=torch.long, device="cuda")
            model(ids, labels=ids).loss.backward(), optimizer.step(), optimizer.zero_grad()
        peaks.append(torch.cuda.max_memory_allocated())
    """
    nb.run("peaks, PAGED = [], False")
    real = nb.measure(cell)
    nb.run("PAGED, expected, peaks = True, peaks, []\ndel model, optimizer, ids\n%gpufree -q")
    check = (
        "assert all(abs(one / other - 1) < 0.03 for one, other in zip(peaks, expected, strict=True)), (peaks, expected)"
    )
    predicted = nb.measure(cell + check, f"{SAME_GPU} --time-limit 200")
    assert peak(predicted) == pytest.approx(peak(real), rel=0.03)


@pytest.mark.fresh_imports
def test_weights_are_not_downloaded_and_a_model_may_spill(nb, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    cell = """
    import transformers
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", device_map="auto", dtype=torch.float32)
    assert {0, "cpu"} == set(model.hf_device_map.values())
    model(torch.ones(1, 8, dtype=torch.long).cuda())
    """
    report = nb.measure(cell, "--on 2GiB --context 1748MiB --time-limit 200")
    assert nb.ns["measured"].fits is not None and "did not download" in " ".join(report["notices"])
    assert sum(each.stat().st_size for each in (tmp_path / "hub").rglob("*") if each.is_file()) < 2**20


@pytest.mark.gpus("2GiB")
def test_the_table_for_a_model_agrees_with_a_run_of_all_its_layers(nb):
    nb.run(f"{LLAMA}\n{SMALL}.save_pretrained('small')\n{SMALL}.config.save_pretrained('bare')")
    nb.run("%gpufit bare --on 2GiB --context 300MiB --tokens 256 -v fit")
    jobs = {(each.task, each.bits): each for each in nb.ns["fit"].jobs}
    assert len(jobs) == 8 and all(each.fits for each in jobs.values()) and "<table" in nb.shown[-1]["text/html"]
    assert jobs["inference", 4].peak < jobs["LoRA", 4].peak < jobs["full training", 16].peak
    nb.run("model = transformers.AutoModelForCausalLM.from_pretrained('small', dtype=torch.bfloat16).cuda().train()")
    nb.run("model.gradient_checkpointing_enable()\noptimizer = torch.optim.AdamW(model.parameters(), fused=True)")
    cell = (
        "ids = torch.ones({}, 256).long().cuda()\nfor _ in range(2):\n    model(ids, labels=ids, "
        "use_cache=False).loss.backward(), optimizer.step(), optimizer.zero_grad()"
    )
    job = jobs["full training", 16]
    assert job.peak == pytest.approx(peak(nb.measure(cell.format(1))), rel=0.03)
    nb.run("optimizer.state.clear()\n%gpufree -q")
    nb.measure(cell.format(job.largest))
    nb.measure(cell.format(job.largest * 3 // 2), raises="OutOfMemoryError")
    assert "no folder" in nb.refusal("%gpufit ./nowhere --on T4")


def test_preference_training_with_trl(nb):
    cell = """
    import datasets, transformers, trl
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, reference = (transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name, num_hidden_layers=1)) for _ in range(2))
    data = datasets.Dataset.from_dict({"prompt": ["Say"] * 4, "chosen": [" yes"] * 4, "rejected": [" no"] * 4})
    settings = trl.DPOConfig("out", per_device_train_batch_size=2, max_steps=2, save_strategy="no")
    trl.DPOTrainer(model, reference, settings, train_dataset=data, processing_class=transformers.AutoTokenizer.from_pretrained(name)).train()
    """
    assert nb.measure(cell, "--on L4 --time-limit 200")["steps"] == 2


def test_a_detector_gets_a_bound(nb):
    cell = """
    from torchvision.models.detection import maskrcnn_resnet50_fpn
    model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None).cuda()
    images = [torch.rand(3, 600, 600, device="cuda")] * 2
    target = {"boxes": torch.tensor([[1.0, 1, 50, 50]]), "labels": torch.ones(1).long(), "masks": torch.ones(1, 600, 600).byte()}
    sum(model(images, [{name: each.cuda() for name, each in target.items()}] * 2).values()).backward()
    with torch.no_grad():
        model.eval()(images)
    """
    report = nb.measure(cell, "--on T4 --time-limit 200")
    assert nb.ns["measured"].fits is None and "guessed on line 8" in report["assumptions"][0]
    assert 2 * 2**30 < peak(report) < 5 * 2**30 and "`nms`" in " ".join(report["notices"])
