# about: Preference tuning with a small LoRA adapter overflows a GPU that holds the base model with room to spare.
# gpus: 1GiB
# raises: OutOfMemoryError
# cause: `reference` is a second copy of the frozen base weights; pass ref_model=None, and the trainer uses the model with its adapter switched off.
# mentions: earlier.run second.cause|ref_model=None
# never: cycle
# needs: trl peft datasets
# %% setup
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer

words = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 1, "<unk>": 2, "good": 3, "bad": 4, "film": 5}, "<unk>"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")
config = LlamaConfig(
    vocab_size=1000,
    hidden_size=1024,
    intermediate_size=2816,
    num_hidden_layers=8,
    num_attention_heads=8,
    use_cache=False,
)
AutoModelForCausalLM.from_config(config).save_pretrained("sft")
pairs = Dataset.from_list([{"prompt": "film " * 8, "chosen": " good film", "rejected": " bad film"}] * 8)
lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
settings = DPOConfig(
    "run",
    per_device_train_batch_size=1,
    max_steps=2,
    bf16=False,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
# %% faulty
model = get_peft_model(AutoModelForCausalLM.from_pretrained("sft"), lora)
reference = AutoModelForCausalLM.from_pretrained("sft")
trainer = DPOTrainer(model, ref_model=reference, args=settings, train_dataset=pairs, processing_class=tokenizer)
trainer.train()
# %% fixed
model = get_peft_model(AutoModelForCausalLM.from_pretrained("sft"), lora)
trainer = DPOTrainer(model, ref_model=None, args=settings, train_dataset=pairs, processing_class=tokenizer)
trainer.train()
