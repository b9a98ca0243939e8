"""Small training programs, put together at random from the parts that a careless fix would break."""

import random

_MODELS = [
    "nn.Sequential(nn.Linear(32, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 8))",
    "nn.Sequential(nn.Sequential(*[nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 32)) "
    "for _ in range(4)]), nn.Linear(32, 8))",
    "nn.Sequential(nn.Sequential(*[nn.Sequential(nn.Linear(32, 512), nn.BatchNorm1d(512), nn.ReLU(), "
    "nn.Linear(512, 32, bias=False)) for _ in range(4)]), nn.Linear(32, 8))",
]
_LOSSES = [
    "F.cross_entropy(out, y)",
    "F.cross_entropy(out, padded, ignore_index=-100)",
    "F.cross_entropy(out, y, weight=class_weights.to(device))",
    "1 - 2 * (out.softmax(1) * F.one_hot(y, 8)).sum() / (out.softmax(1).square().sum() + len(y))",
    "F.cross_entropy(out[:64] @ out[64:128].T, torch.arange(64, device=device))",
    "(out - out.mean(0)).square().mean()",
]
_BEFORE_BACKWARD = [
    "terms.append(out.softmax(1).mean(0).square().sum())\nloss = loss + terms[-1]",
    "if loss.item() < 0.5:\n    loss = loss + model(x).square().mean()",
    "if loss.item() > 1.5:\n    loss = loss + model(x).abs().mean()",
]
_BEFORE_STEP = [
    "norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())",
    "nn.utils.clip_grad_value_(model.parameters(), 0.01)",
]
_AFTER_STEP = [
    "scheduler.step()",
    "print(step, round(loss.item(), 3))",
    "history.append(loss)",
    "total = total + loss",
    "correct += (out.argmax(1) == y).sum()",
    "outputs.append(model(x[:2048]))",
    "norms.append(sum(each.grad.norm() for each in model.parameters()).item())",
]


def generate(seed):
    """A cell that sets everything up, and one that trains."""
    draw = random.Random(seed)
    setup = f"""device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed({seed})
model = {draw.choice(_MODELS)}.to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum={draw.choice([0, 0.9])})
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
data, labels, class_weights = torch.randn(4096, 32), torch.randint(8, (4096,)), torch.rand(8)"""
    forward = [
        "x, y = data.to(device), labels.to(device)",
        "padded = y.masked_fill(torch.arange(len(y), device=device) > 1500, -100)",
        "out = model(x)",
        f"loss = {' + '.join(draw.sample(_LOSSES, draw.randint(1, 3)))}",
        *draw.sample(_BEFORE_BACKWARD, draw.randint(0, 2)),
    ]
    forward.insert(draw.choice([0, len(forward)]), "optimizer.zero_grad()")
    body = [*forward, "loss.backward()", *draw.sample(_BEFORE_STEP, draw.randint(0, 1)), "optimizer.step()"]
    lines = "\n".join([*body, *draw.sample(_AFTER_STEP, draw.randint(1, 4))]).split("\n")
    start = "history, outputs, norms, terms, total, correct = [], [], [], [], 0, 0\nfor step in range(3):"
    return setup, "\n    ".join([start, *lines])
