"""Real ranks on gloo: under torchrun, Lightning and accelerate, with the recipes of docs/distributed.md."""

from pathlib import Path

import pytest

from support.datasets import edit_column, edit_json, make_dataset
from support.loading import checked, read
from support.ranks import flat

AGREEMENT = """
os.environ["FRAMEFEED_HELPERS"] = "0"
dist.init_process_group("gloo")
rank, found = dist.get_rank(), {}

def case(name, before, in_step=True, **options):
    loader = dataset.to_dataloader(4, **{"shuffle": "sampler" not in options, "seed": 0} | options)
    before(loader)
    dist.barrier()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if rank and not in_step:
            dist.barrier()
        for epoch in range(3):
            for batch in loader:
                in_step and dist.barrier()
        if not rank and not in_step:
            dist.barrier()
    found[name] = [str(each.message) for each in caught]

def peek(loader):
    next(iter(loader))

case("alike", id)
case("one after the other", id, in_step=False)
case("all peek", peek)
case("one looks at another loader", lambda _: rank or peek(dataset.to_dataloader(4, True, seed=9)))
case("one peeks, and all set the epoch", lambda loader: (rank or peek(loader), loader.set_epoch(0)))
case("one peeks, and all resume", lambda loader: (rank and peek(loader), loader.set_epoch(5)))
case("one peeks", lambda loader: rank or peek(loader))
case("one resumes", lambda loader: rank or loader.set_epoch(5))
case("other seeds", id, seed=rank)
case("other samplers", id, sampler=list(range(50))[:: 1 - 2 * rank], shard_sampler=True)

def alone(name, loader, then=()):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rank or list(loader())
        dist.barrier()
        for batch in then:
            dist.barrier()
    lone[name] = [str(each.message) for each in caught]

lone, refused = {}, {}
alone("made by one", lambda: dataset.to_dataloader(9))
alone("all samples", lambda: dataset.to_dataloader(10, world_size=1))
evaluation = dataset.to_dataloader(11)
alone("made by all", lambda: evaluation, dataset.to_dataloader(3, shuffle=True))
for name, own in {
    "lengths": dataset.select(range(40 + 10 * rank)),
    "rows": dataset.select(range(rank, 48 + rank)),
    "own": dataset.select(range(30 + 20 * rank)),
}.items():
    batches = iter(own.to_dataloader(2 + (name == "rows") * 3, world_size=1 if name == "own" else None))
    for step in range(6):
        try:
            name in refused or next(batches, None)
        except ff.FramefeedError as error:
            refused[name] = str(error)
        dist.barrier()
tell(rank, [found, lone, refused])
dist.barrier()
dist.destroy_process_group()
"""


def test_ranks_that_disagree_are_told_so_once(ranks):
    causes = {
        "one peeks": "rank 0 is in epoch 1",
        "one resumes": "rank 0 is in epoch 5",
        "other seeds": "shuffle epoch 0 differently",
        "other samplers": "shuffle epoch 0 differently",
    }
    (first, lone, refused), (second, not_lone, also_refused) = ranks(AGREEMENT, 2)
    assert [len(told) for told in lone.values()] == [1, 0, 1] and not any(not_lone.values())
    assert all("only its share of the 50 samples" in each for told in lone.values() for each in told)
    assert list(refused) == list(also_refused) == ["lengths", "rows"]
    assert "40 and 50 samples" in refused["lengths"] and "different datasets" in refused["rows"]
    assert {name: len(told) for name, told in first.items()} == {name: int(name in causes) for name in first}
    assert all(cause in first[name][0] for name, cause in causes.items())
    assert [len(told) for told in second.values()] == [len(told) for told in first.values()]


TORCHRUN = """
other = ff.LeRobotDataset(root, cameras={"cam": "cam"}, episodes=[1], return_uint8=True)
mixture = ff.Mixture([dataset, other], weights=[1, 2], samples=75)
batch_size, steps = json.loads(sys.argv[3])
blocks = {"shuffle": "blocks", "block_size": 4, "pool_blocks": 2}
orders = {"shuffle": True}, blocks
loaders = [each.to_dataloader(batch_size, **order) for each in (dataset, mixture) for order in orders]
dist.init_process_group("gloo")
for loader, state in zip(loaders, torch.load("states.pt") if os.path.exists("states.pt") else []):
    loader.load_state_dict(state)
found = []
for loader in loaders:
    found.append([])
    for batch in islice(loader, steps):
        found[-1].append((batch["index"] + 100 * batch.get("dataset_index", 0)).tolist())
        checked([batch])
        dist.barrier()
if dist.get_rank() == 0:
    torch.save([loader.state_dict() for loader in loaders], "states.pt")
tell(dist.get_rank(), found)
dist.barrier()
dist.destroy_process_group()
"""


def test_torchrun_resumes_on_other_numbers_of_ranks(ranks):
    told = ranks(TORCHRUN, 2, "[4, 2]") + ranks(TORCHRUN, 3, "[2, 2]") + ranks(TORCHRUN, 2, "[5, null]")
    shuffled, blocks, *mixtures = (flat(*parts) for parts in zip(*told))
    assert shuffled == blocks == list(range(50))
    for seen in mixtures:
        assert len(seen) == 75 and len(set(seen[:25])) == 25 and seen[24] < 100
        assert {seen.count(index) for index in range(120, 133)} == {3, 4}


LIGHTNING = """
import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

class Policy(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), {}

    def training_step(self, batch, _):
        self.seen.setdefault(self.current_epoch, []).extend(checked([batch]))
        return self.layer(batch["timestamp"][:, None]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

loader, found = dataset.to_dataloader(8, shuffle=True), []
keeping = [
    ModelCheckpoint(out, "{epoch}", save_top_k=-1),
    ModelCheckpoint(out, "{step}", save_top_k=-1, every_n_train_steps=2),
]
for checkpoint in (None, "epoch=1.ckpt", "step=6.ckpt", "step=8.ckpt"):
    trainer = L.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=4, logger=False, enable_progress_bar=False,
        enable_checkpointing=not checkpoint, callbacks=[] if checkpoint else keeping,
    )
    trainer.fit(policy := Policy(), loader, ckpt_path=checkpoint)
    found.append(policy.seen)
    loader = dataset.to_dataloader(8, shuffle=True)
tell(trainer.global_rank, found)
trainer.strategy.barrier()
"""


def test_lightning_shards_and_resumes(ranks, painted, in_process):
    pytest.importorskip("lightning")
    for rank, (whole, *resumed) in enumerate(ranks(LIGHTNING, 2, with_torchrun=False)):
        loader = read(painted).to_dataloader(8, shuffle=True, rank=rank, world_size=2)
        assert whole == {str(epoch): checked(loader) for epoch in range(4)}
        later = {epoch: whole[epoch] for epoch in "23"}
        assert resumed == [later, {"1": whole["1"][2:]} | later, later]


ACCELERATE = """
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
sampler = torch.utils.data.RandomSampler(dataset)
loader = dataset.to_dataloader(int(sys.argv[3]), sampler=sampler, shard_sampler=True)
torch.manual_seed(accelerator.process_index)
model, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
accelerator.register_for_checkpointing(loader)
if is_resumed := os.path.exists("checkpoint"):
    accelerator.load_state("checkpoint")
found = {}
for epoch in range(loader.state_dict()["epoch"], 2):
    loader.set_epoch(epoch)
    for batch in islice(loader, None if is_resumed or not epoch else 2):
        accelerator.backward(model(batch["timestamp"].to(accelerator.device)[:, None]).sum())
        found.setdefault(epoch, []).extend(checked([batch]))
accelerator.save_state("checkpoint")
tell(accelerator.process_index, found)
accelerator.wait_for_everyone()
accelerator.end_training()
"""


def test_accelerate_shards_a_sampler_and_resumes(ranks):
    pytest.importorskip("accelerate")
    before, after = ranks(ACCELERATE, 2, "8"), ranks(ACCELERATE, 2, "4")
    assert flat(*(each["0"] for each in before)) == list(range(50))
    assert flat(*(each["1"] for each in before + after)) == list(range(50))
    assert before[0]["0"][:2] != before[0]["1"] and list(after[0]) == ["1"]


def test_the_example_project_resumes_on_two_ranks(ranks, painted, tmp_path):
    other = make_dataset(tmp_path / "other", lengths=(12, 12), videos=("top",), size=(32, 48))
    for key in "action", "observation.state":  # This robot has two joints, and is idle in three rows.
        edit_column(
            other / "data/chunk-000/file-000.parquet",
            key,
            lambda rows: [row[:2] if n > 2 else [0, 0] for n, row in enumerate(rows)],
        )
        edit_json(other / "meta/info.json", lambda info, key=key: info["features"][key].update(shape=[2]))
    script = f"""
import runpy
sys.argv[1:] = root, {str(other)!r}, out
os.environ["FRAMEFEED_HELPERS"] = "0"
from framefeed.loader.loader import Loader
seen, batches_of = [], Loader.__iter__
def watched(loader):
    for batch in batches_of(loader):
        seen.append(batch["index"].tolist())
        yield batch
Loader.__iter__ = watched
made = runpy.run_path({str(Path(__file__).parents[2] / "examples/project.py")!r})
whole = [batch["index"].tolist() for batch in made["mixture"].to_dataloader(4, True)]
sizes = [len(each) for each in (*made["training"], *made["held_out"])]
actions = made["actions"].isfinite().sum().item()
tell(os.environ["RANK"], [seen[:len(whole)], whole, made["step"], sizes, actions])
"""
    results = ranks(script, 2)
    for seen, whole, resumed, sizes, actions in results:
        assert seen == whole and resumed == len(whole) - 3 > 0
        assert sizes == [33, 9, 17, 12] and actions == 4 * 3
    assert results[0][0] != results[1][0]
