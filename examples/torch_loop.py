"""A plain PyTorch loop: predict the next actions from a picture. python examples/torch_loop.py DATASET"""

import sys

import torch

import framefeed as ff

root = sys.argv[1]
meta = ff.open_dataset(root).meta
camera, horizon = meta.camera_keys[0], 8
dataset = ff.open_dataset(
    root, delta_steps={"action": range(horizon)}, cameras=[camera], image_size=(32, 32), cache="1GiB"
)
loader = dataset.to_dataloader(batch_size=16, shuffle=True, seed=0)

model = torch.nn.Sequential(
    torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, horizon * meta.shapes["action"][0])
)
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(3):
    total = 0.0
    for batch in loader:
        errors = (model(batch[camera]).view_as(batch["action"]) - batch["action"]).abs()
        loss = errors[~batch["action_is_pad"]].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch}: loss {total / len(loader):.4f}")
