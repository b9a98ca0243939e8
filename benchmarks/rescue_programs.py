"""Healthy programs of varied style. Each is a cell that sets it up, and one that leaves its outcome in `result`."""

COMMON = """
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
def block(width, wide):
    return nn.Sequential(nn.Linear(width, wide), nn.GELU(), nn.Linear(wide, width))
def convs(first, last, norm=nn.BatchNorm2d):
    return [nn.Conv2d(first, last, 3, padding=1), norm(last), nn.ReLU(True)]
def weights(*models):
    return [each.detach().cpu() for model in models for each in model.state_dict().values()]
"""


def training(setup, loss, optimizer="SGD(model.parameters(), lr=0.01, momentum=0.9)"):
    cell = f"""
for step in range(2):
    optimizer.zero_grad()
    loss = {loss}
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
result = weights(model)"""
    return f"{setup}\noptimizer = torch.optim.{optimizer}", cell


U_NET = """
class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        def double(first, last):
            return nn.Sequential(*convs(first, last), *convs(last, last))
        self.one, self.two, self.middle = double(1, 8), double(8, 16), double(16, 32)
        self.up_two, self.up_one, self.out = double(48, 16), double(24, 8), nn.Conv2d(8, 1, 1)
    def forward(self, x):
        one = self.one(x)
        two = self.two(F.avg_pool2d(one, 2))
        x = self.up_two(torch.cat([two, F.interpolate(self.middle(F.avg_pool2d(two, 2)), scale_factor=2)], 1))
        return self.out(self.up_one(torch.cat([one, F.interpolate(x, scale_factor=2)], 1)))
def dice(scores, mask):
    return 1 - 2 * (scores.sigmoid() * mask).sum() / (scores.sigmoid().sum() + mask.sum())
model, x = UNet().to(device), torch.rand(48, 1, 128, 128)"""
GAN = """
maker = nn.Sequential(*convs(4, 16), *convs(16, 16), *convs(16, 16), *convs(16, 16), nn.Conv2d(16, 1, 1)).to(device)
critic = nn.Sequential(*convs(1, 16), *convs(16, 16), *convs(16, 16), *convs(16, 16), nn.Conv2d(16, 1, 1)).to(device)
for_maker, for_critic = (torch.optim.SGD(each.parameters(), lr=0.01) for each in (maker, critic))
noise, real = torch.randn(96, 4, 64, 64), torch.randn(96, 1, 64, 64)"""
GAN_STEP = """
for step in range(2):
    fake = maker(noise.to(device))
    critic.zero_grad()
    (critic(fake.detach()).mean() - critic(real.to(device)).mean()).backward()
    for_critic.step()
    maker.zero_grad()
    critic(fake).mean().neg().backward()
    for_maker.step()
result = weights(maker, critic)"""
TAGGER = """
class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.out = nn.Embedding(100, 32), nn.LSTM(32, 64, 2), nn.Linear(64, 5)
    def forward(self, ids):
        return self.out(self.rnn(self.embed(ids))[0])
model, ids = Tagger().to(device), torch.randint(100, (64, 1500))"""
UNROLLED = """
class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = block(16, 512)
    def forward(self, state):
        for _ in range(12):
            state = state + 0.1 * self.cell(state)
        return state
model, x = Unrolled().to(device), torch.randn(8000, 16)"""
GRAPH = """
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.message = nn.Sequential(nn.Linear(32, 96), nn.SiLU(), nn.Linear(96, 16))
    def forward(self, nodes, edges):
        return nodes.index_add(0, edges[1], 0.01 * self.message(torch.cat([nodes[edges[0]], nodes[edges[1]]], 1)))
class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({name: Layer() for name in "abcdef"})
    def forward(self, nodes, edges):
        for layer in self.layers.values():
            nodes = layer(nodes, edges)
        return nodes
model, nodes, edges = Graph().to(device), torch.randn(5000, 16), torch.randint(5000, (2, 80_000))"""
TOWERS = """
class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(3, 32, 1), nn.GELU(), nn.Conv2d(32, 32, 1), nn.GELU())
        self.text = nn.Sequential(nn.Embedding(100, 32), block(32, 256))
    def forward(self, images, ids):
        return self.image(images).mean((2, 3)) @ self.text(ids).mean(1).T
model, images, ids = Towers().to(device), torch.randn(512, 3, 40, 40), torch.randint(100, (512, 64))"""
LANGUAGE = """
class Language(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 2, 256, dropout=0.0, batch_first=True)
        self.embed, self.body = nn.Embedding(WORDS, 32), nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.head = nn.Linear(32, WORDS)
    def forward(self, ids):
        return self.head(self.body(self.embed(ids)))
model, ids = Language().to(device), torch.randint(WORDS, (ROWS, 128))"""
NEXT_WORD = "F.cross_entropy(model(ids.to(device)).flatten(0, 1), ids.to(device).flatten(), ignore_index=0)"
OWN_TRAINER = """
class Learner:
    def __init__(self, net):
        self.net, self.optimizer = net.to(device), torch.optim.SGD(net.parameters(), lr=0.01)
    def fit(self, batches):
        for x in batches:
            self.net(x.to(device)).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
learner, batches = Learner(nn.Sequential(*[block(16, 512) for _ in range(6)])), torch.randn(2, 16_000, 16)"""
FIT = """
def make():
    return nn.Sequential(*[block(16, 512) for _ in range(6)])
def fit(net, x):
    optimizer = torch.optim.SGD(net.to(device).parameters(), lr=0.01)
    for step in range(2):
        optimizer.zero_grad()
        net(x.to(device)).square().mean().backward()
        optimizer.step()
    return net
x = torch.randn(16_000, 16)"""
MEAN_SQUARE = "model(x.to(device)).square().mean()"

PROGRAMS = {
    "equal blocks": training(
        "model, x = nn.Sequential(*[block(16, 512) for _ in range(6)]).to(device), torch.randn(16_000, 16)", MEAN_SQUARE
    ),
    "flat, with BatchNorm": training(
        "model = nn.Sequential(*[each for _ in range(12) for each in convs(8, 8)]).to(device)\n"
        "x = torch.randn(128, 8, 64, 64)",
        MEAN_SQUARE,
    ),
    "U-Net, Dice loss": training(U_NET, "dice(model(x.to(device)), x.to(device))"),
    "GAN": (GAN, GAN_STEP),
    "LSTM, time first": training(
        TAGGER, "F.cross_entropy(model(ids.to(device)).flatten(0, 1), ids.to(device).flatten() % 5)"
    ),
    "one cell, many calls": training(UNROLLED, MEAN_SQUARE),
    "graph, dictionary of layers": training(GRAPH, "model(nodes.to(device), edges.to(device)).square().mean()"),
    "two towers": training(
        TOWERS, "F.cross_entropy(model(images.to(device), ids.to(device)), torch.arange(512, device=device))"
    ),
    "language model, few words": training(f"WORDS, ROWS = 50, 256{LANGUAGE}", NEXT_WORD),
    "language model, many words": training(f"WORDS, ROWS = 8000, 32{LANGUAGE}", NEXT_WORD),
    "large weights, AdamW": training(
        "model, x = nn.Sequential(*[block(512, 2048) for _ in range(12)]).to(device), torch.randn(8, 512)",
        MEAN_SQUARE,
        "AdamW(model.parameters())",
    ),
    "inference": (
        "model, x = block(16, 1024).to(device).eval(), torch.randn(50_000, 16)",
        "with torch.no_grad():\n    result = model(x.to(device)).cpu()",
    ),
    "ensemble": (
        "models, x = [block(1024, 4096).eval() for _ in range(10)], torch.randn(16, 1024)",
        "with torch.no_grad():\n    result = sum(each.to(device)(x.to(device)) for each in models).cpu()",
    ),
    "own trainer class": (OWN_TRAINER, "learner.fit(batches)\nresult = weights(learner.net)"),
    "model passed inline": (FIT, "result = weights(fit(make(), x))"),
    "model = fit(model)": (f"{FIT}\nmodel = make()", "model = fit(model, x)\nresult = weights(model)"),
}
