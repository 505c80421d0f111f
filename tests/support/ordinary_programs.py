"""Programs from several fields, which load nothing and know nothing of the override.

python ordinary_programs.py DEVICE [NAME...] prints a digest for each.
"""

import sys
import tempfile

import torch
import torch.nn.functional as F
from torch import distributions, nn

from seeded_programs import digest, language_model


def fit(loss, *optimizers):
    """Two steps, and then the weights."""
    for _ in range(2):
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss().backward()
        for optimizer in optimizers:
            optimizer.step()
    return [x for one in optimizers for group in one.param_groups for x in group["params"]]


def trainer(device):
    from peft import LoraConfig, get_peft_model
    from transformers import PrinterCallback, Trainer, TrainingArguments

    adapter = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
    model = get_peft_model(language_model("cpu"), adapter)
    texts = [{"input_ids": x, "labels": x} for x in torch.randint(1, 50, (16, 9))]
    with tempfile.TemporaryDirectory() as folder:
        options = {"bf16": True, "activation_checkpointing": True, "use_cpu": device == "cpu"}
        arguments = TrainingArguments(folder, num_train_epochs=1, disable_tqdm=True, **options)
        fitting = Trainer(model, arguments, train_dataset=texts)
        fitting.remove_callback(PrinterCallback)
        fitting.train()
    assert model.device.type == device and "fused" in arguments.optim
    return model.parameters()


def pipeline(device):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    net = UNet2DModel(8, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, **blocks)
    sample = DDPMPipeline(net, DDPMScheduler(20)).to(device)
    sample.set_progress_bar_config(disable=True)
    return [torch.from_numpy(sample(2, num_inference_steps=2, output_type="np").images.copy())]


def whisper(device):
    from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sides = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = WhisperConfig(vocab_size=50, d_model=16, max_source_positions=50, **sides, **tokens)
    config.begin_suppress_tokens = None
    model = WhisperForConditionalGeneration(config).eval().to(device)
    extract, sound = WhisperFeatureExtractor(chunk_length=1), (torch.randn(12000) * 0.1).numpy()
    mels = extract(sound, sampling_rate=16000, return_tensors="pt", device=device).input_features
    said = model.generate(mels.to(device), max_new_tokens=3)
    return mels, said, model(mels.to(device), decoder_input_ids=said).logits


def recommender(device):
    bags = nn.EmbeddingBag(40, 8, mode="sum", sparse=True).to(device)
    users, head = nn.Embedding(9, 8, sparse=True).to(device), nn.Linear(8, 1).to(device)

    def loss():
        items, who = torch.randint(40, (30,), device=device), torch.randint(9, (6,), device=device)
        starts = torch.arange(0, 30, 5, device=device)
        tastes = bags(items, starts, torch.rand(30, device=device)) * users(who)
        scores = head(tastes)[:, 0]
        return F.binary_cross_entropy_with_logits(scores - scores.median(), (who % 2).float())

    return fit(
        loss,
        torch.optim.SparseAdam(bags.parameters()),
        torch.optim.Adagrad(users.parameters()),
        torch.optim.SGD(head.parameters(), 0.1, momentum=0.9, fused=True),
    )


def graph_network(device):
    edges, x = torch.randint(20, (2, 90), device=device), torch.randn(20, 8, device=device)
    ones = torch.ones(90, device=device)
    weights = x.new_zeros(20).index_add(0, edges[0], ones).rsqrt()[edges[0]]
    links = torch.sparse_coo_tensor(edges, weights, (20, 20), check_invariants=True)
    layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 3)]).to(device)
    sizes = torch.tensor([5, 11, 4], device=device)

    def loss():
        nodes = links.to_sparse_csr() @ layers[1](torch.sparse.mm(links, layers[0](x)).relu())
        graphs = torch.segment_reduce(nodes, "mean", lengths=sizes)
        return F.multi_margin_loss(graphs, torch.arange(3, device=device))

    return fit(loss, torch.optim.Adam(layers.parameters(), fused=True))


def unet(device):
    down = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.InstanceNorm3d(4), nn.LeakyReLU())
    middle = nn.Sequential(nn.MaxPool3d(2), nn.Conv3d(4, 4, 3, padding=1), nn.AvgPool3d(3, 1, 1))
    up, head = nn.ConvTranspose3d(4, 4, 2, 2), nn.Conv3d(8, 2, 1)
    model = nn.ModuleList([down, middle, up, head]).to(device)

    def loss():
        scan = torch.randn(2, 1, 6, 6, 6, device=device)
        skip = down(scan)
        classes = head(torch.cat([skip, up(middle(skip))], 1))
        return F.cross_entropy(classes, (scan[:, 0] > 0).long())

    return fit(loss, torch.optim.AdamW(model.parameters(), fused=True))


def detector(device):
    """Deformable attention: each query reads the features at points that it predicts."""
    features, points, boxes = nn.Conv2d(3, 8, 3), nn.Linear(8, 8), nn.Linear(8, 4)
    queries = nn.Embedding(5, 8)
    model = nn.ModuleList([features, points, boxes, queries]).to(device)
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(device)
    for _ in range(2):
        image = torch.rand(2, 3, 21, 17, device=device)
        image = F.interpolate(image, (10, 10), mode="bilinear", antialias=True)
        grid = points(queries.weight).tanh().view(1, 5, 4, 2).expand(2, -1, -1, -1)
        seen = F.grid_sample(features(image), grid, align_corners=False).mean(3).mT
        costs = torch.cdist(boxes(seen).sigmoid(), torch.rand(2, 3, 4, device=device), p=1)
        optimizer.zero_grad()
        scaler.scale(costs.amin(1).mean()).backward()
        scaler.step(optimizer), scaler.update()
    return model.parameters()


def ppo(device):
    policy = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 5)).to(device)
    for layer in policy[::2]:
        nn.init.orthogonal_(layer.weight, 2**0.5)
    states, rewards = torch.randn(32, 4, device=device), torch.randn(32, device=device)

    def act():
        outputs = policy(states)
        return distributions.Beta(*(F.softplus(outputs[:, :4]) + 1).chunk(2, 1)), outputs[:, 4]

    with torch.no_grad():
        actions = act()[0].sample()
        before, advantage = act()[0].log_prob(actions).sum(1), rewards - act()[1]

    def loss():
        choice, values = act()
        ratio = (choice.log_prob(actions).sum(1) - before).exp()
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        return F.mse_loss(values, rewards) - gain - 0.01 * choice.entropy().mean()

    return fit(loss, torch.optim.Adam(policy.parameters()))


def vae(device):
    encoder, decoder = nn.Linear(12, 6).to(device), nn.Linear(3, 12).to(device)
    counts = torch.poisson(torch.full((8, 12), 3.0, device=device))

    def loss():
        mean, spread = encoder(counts.log1p()).chunk(2, 1)
        codes = distributions.Normal(mean, F.softplus(spread))
        surprise = -distributions.Poisson(decoder(codes.rsample()).exp()).log_prob(counts)
        return surprise.sum() + distributions.kl_divergence(codes, distributions.Normal(0, 1)).sum()

    return fit(loss, torch.optim.Adam([*encoder.parameters(), *decoder.parameters()]))


def gaussian_process(device):
    x, new = torch.rand(40, 2, device=device), torch.rand(5, 2, device=device)
    y, scales = (x * 6).sin().sum(1), torch.zeros(3, device=device, requires_grad=True)

    def kernel(a, b):
        return (scales[0] - torch.cdist(a, b) ** 2 * scales[1].exp()).exp()

    def noisy():
        return kernel(x, x) + (scales[2] - 3).exp() * torch.eye(40, device=device)

    def loss():
        return -distributions.MultivariateNormal(torch.zeros_like(y), noisy()).log_prob(y)

    fit(loss, torch.optim.Adam([scales], 0.1))
    return scales, kernel(new, x) @ torch.linalg.solve(noisy(), y), noisy().logdet()


PROGRAMS = (trainer, pipeline, whisper, recommender, graph_network, unet, detector, ppo, vae)
PROGRAMS += (gaussian_process,)

if __name__ == "__main__":
    device, *names = sys.argv[1:]
    for program in PROGRAMS:
        if not names or program.__name__ in names:
            torch.manual_seed(0)
            print(program.__name__, digest(*program(device)))
