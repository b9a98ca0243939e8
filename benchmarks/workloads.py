"""Cells to predict, and to run for real on stand-in GPUs."""

LOOP = """
optimizer = torch.optim.{optimizer}
for step in range(3):
    optimizer.zero_grad()
    loss = {loss}
    loss.backward()
    optimizer.step()
"""


def training(setup, loss, optimizer="Adam(model.parameters())"):
    return setup.strip("\n") + LOOP.format(loss=loss, optimizer=optimizer)


# As in torchvision, which does not install beside the CPU build.
RESNET_50 = """
def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))

class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.a, self.b = convolution(inputs, width, 1), convolution(width, width, 3, stride)
        self.c = convolution(width, 4 * width, 1)
        self.skip = convolution(inputs, 4 * width, 1, stride) if inputs != 4 * width else nn.Identity()

    def forward(self, x):
        return self.c(self.b(self.a(x).relu_()).relu_()).add_(self.skip(x)).relu_()

def stage(inputs, width, blocks, stride):
    first = Bottleneck(inputs, width, stride)
    return nn.Sequential(first, *[Bottleneck(4 * width, width, 1) for _ in range(blocks - 1)])

def resnet50():
    stem = convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    stages = stage(64, 64, 3, 1), stage(256, 128, 4, 2), stage(512, 256, 6, 2), stage(1024, 512, 3, 2)
    return nn.Sequential(*stem, *stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))
"""


def vision(name, batch, place=".cuda()"):
    definition = RESNET_50 if name == "resnet50" else f"from torchvision.models import {name}"
    return f"""
{definition}
model = {name}(){place}
batch_size = {batch}
x, y = torch.empty(batch_size, 3, 224, 224, device="cuda"), torch.zeros(batch_size, dtype=torch.long, device="cuda")"""


def language(kind, config, batch, length):
    return f"""
import transformers
with torch.device("cuda"):
    model = transformers.{kind}(transformers.{config})
tokens = torch.zeros({batch}, {length}, dtype=torch.long, device="cuda")"""


def resnet50(batch, amp):
    """As in the published measurements."""
    return f"""{vision("resnet50", batch).strip()}
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
scaler = torch.amp.GradScaler(enabled={amp})
for step in range(3):
    optimizer.zero_grad()
    with torch.autocast("cuda", enabled={amp}):
        loss = F.cross_entropy(model(x), y)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""


CLASSIFY, PREDICT = "F.cross_entropy(model(x), y)", "model(tokens, labels=tokens).loss"
SMALL_LLAMA = "LlamaConfig(hidden_size=1024, intermediate_size=2816, num_hidden_layers=4, num_attention_heads=8)"
ENCODER = """
model = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 4).cuda()
x = torch.empty(32, 256, 512, device="cuda")"""
MLP = (
    "model = nn.Sequential(*[nn.Sequential(nn.Linear(1024, 2048), nn.GELU(), nn.Linear(2048, 1024)) for _ in "
    "range(4)]).cuda()"
)
LORA = '\nimport peft\nmodel = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))'
GAN = """
def block(a, b): return nn.Sequential(nn.ConvTranspose2d(a, b, 4, 2, 1), nn.BatchNorm2d(b), nn.ReLU())
generator = nn.Sequential(block(100, 256), block(256, 128), block(128, 64), block(64, 3)).cuda()
critic = nn.Sequential(nn.Conv2d(3, 64, 4, 2, 1), nn.LeakyReLU(), nn.Conv2d(64, 128, 4, 2, 1), nn.Flatten()).cuda()
optimizers = [torch.optim.Adam(each.parameters()) for each in (generator, critic)]
for step in range(3):
    fake, real = generator(torch.randn(256, 100, 4, 4, device="cuda")), torch.randn(256, 3, 64, 64, device="cuda")
    optimizers[1].zero_grad()
    (critic(fake.detach()).mean() - critic(real).mean()).backward()
    optimizers[1].step()
    optimizers[0].zero_grad()
    critic(fake).mean().backward()
    optimizers[0].step()
"""
LATE = f"""{MLP}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, 311):
    optimizer.zero_grad()
    model(torch.randn(64, 1024, device="cuda")).sum().backward()
    optimizer.step()
    if step % 300 == 0:
        score = model(torch.randn(20_000, 1024, device="cuda")).mean().item()
"""

WORKLOADS = {
    "ResNet-50": resnet50(32, amp=False),
    "ResNet-50, mixed precision": resnet50(64, amp=True),
    "MobileNetV2, channels last": training(
        vision("mobilenet_v2", 32, '.to("cuda", memory_format=torch.channels_last)'), CLASSIFY
    ),
    "ResNet-18, DataParallel": training(vision("resnet18", 64) + "\nmodel = nn.DataParallel(model)", CLASSIFY),
    "ViT-B/16": training(vision("vit_b_16", 16), CLASSIFY),
    "TransformerEncoder": training(ENCODER, "model(x).square().mean()"),
    "GPT-2": training(language("GPT2LMHeadModel", "GPT2Config()", 4, 256), PREDICT, "AdamW(model.parameters())"),
    "Llama with LoRA": training(language("LlamaForCausalLM", SMALL_LLAMA, 4, 512) + LORA, PREDICT),
    "LSTM": training(
        'model = nn.LSTM(256, 512, 2, batch_first=True).cuda()\nx = torch.empty(128, 200, 256, device="cuda")',
        "model(x)[0].square().mean()",
    ),
    "GAN": GAN,
    "MLP with %recompute": training(
        f'{MLP}\n%recompute -q model.*\nx = torch.empty(16384, 1024, device="cuda")', "model(x).sum()"
    ),
    "evaluation at step 300": LATE,
}
LLAMA_7B = training(language("LlamaForCausalLM", "LlamaConfig()", 1, 512), PREDICT, "SGD(model.parameters())")
_1B = (
    "LlamaConfig(vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, "
    "num_key_value_heads=8, tie_word_embeddings=True)"
)
LLAMA_1B = training(language("LlamaForCausalLM", _1B, 4, 1024), PREDICT, "AdamW(model.parameters())")
PUBLISHED_MIB = {"fp32": (resnet50(256, amp=False), 21399.0), "mixed precision": (resnet50(256, amp=True), 11210.3)}

TOWERS = training(
    """
import torchvision, transformers
class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.visual = torchvision.models.vit_b_16(num_classes=768)
        self.text = transformers.DistilBertModel(transformers.DistilBertConfig())
    def forward(self, images, ids):
        return self.visual(images) @ self.text(input_ids=ids).last_hidden_state[:, 0].T
model = Towers().cuda()
images, ids = torch.empty(1024, 3, 224, 224, device="cuda"), torch.ones(1024, 64, dtype=torch.long, device="cuda")
""",
    "F.cross_entropy(model(images, ids), torch.arange(1024, device='cuda'))",
    "AdamW(model.parameters())",
)
