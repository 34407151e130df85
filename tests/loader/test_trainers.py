"""The loader in accelerate, Hugging Face's Trainer and Lightning, beside torch's own in the same script."""

import pickle

import pytest

from support.loading import read
from support.ranks import flat

HUGGING_FACE = """
import zlib, accelerate, transformers
from torch.utils.data import DataLoader, RandomSampler
os.environ["FRAMEFEED_HELPERS"] = "0"
warnings.filterwarnings("error", ".*(len.loader|went through a pass)")
accelerator, found = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), {}
odd = dataset.select(range(43))
makers = {"torch": DataLoader, "ours": lambda data, *given, **options: data.to_dataloader(*given, **options)}

def usual_loop(loader, save_at=None, resume_at=None):
    accelerator.free_memory()
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 4, 3 * len(loader) // 2)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    steps, (first_epoch, skipped) = [], divmod(resume_at or 0, len(loader))
    if resume_at:
        accelerator.load_state(f"state{resume_at}")
    for epoch in range(first_epoch, 3):
        is_resumed = resume_at and epoch == first_epoch
        for batch in accelerator.skip_first_batches(loader, skipped) if is_resumed else loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["timestamp"][:, None]).sum())
                steps.append([schedule.get_last_lr(), accelerator.sync_gradients, checked([batch])[0]])
                optimizer.step(), schedule.step(), optimizer.zero_grad()
            if len(steps) in (save_at or ()):
                accelerator.save_state(f"state{len(steps)}")
                accelerator.wait_for_everyone()
    return steps

for name, make in makers.items():
    found[name] = own = {"in order": usual_loop(make(odd, 4))}
    own["shuffled"] = usual_loop(make(odd.select(slice(None)), 5, shuffle=True), save_at=(7, 10))
    if name == "ours":
        own["resumed"] = [usual_loop(make(odd.select(slice(None)), 5, True), resume_at=at) for at in (7, 10)]
    own["sampler"] = usual_loop(make(odd, 4, sampler=RandomSampler(odd)))
    own["gathered"] = []
    cases = [(0, 43, 4, 0), (0, 41, 4, 0), (0, 1, 3, 0), (0, 43, 4, 1), (1, 43, 4, 0)]
    for split, count, size, drop_last in cases:
        accelerator.dataloader_config.split_batches = bool(split)
        loader = accelerator.prepare(make(dataset.select(range(count)), size, drop_last=bool(drop_last)))
        gathered = [accelerator.gather_for_metrics(batch["index"]).tolist() for batch in loader]
        own["gathered"].append([len(loader), gathered])
    accelerator.dataloader_config.split_batches = False

accelerator.state.device, device = torch.device("meta"), accelerator.state.device
found["devices"] = [
    next(iter(accelerator.prepare(odd.to_dataloader(4), device_placement=[places])))["cam"].device.type
    for places in (None, False)
]
accelerator.state.device = device

accelerator.free_memory()
loader = odd.to_dataloader(4, shuffle=True)
first = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 1.0)
prepared = accelerator.prepare(first)
found["unprepared"] = [len(loader), len(list(loader))]
second, loader = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 1.0), odd.to_dataloader(4)
found["second run"] = [len(loader), len(accelerator.prepare(second, loader)[1])]

class Model(torch.nn.Linear):
    def forward(self, index, cam, dataset_index=None, labels=None):
        rows = index if dataset_index is None else index + 100 * dataset_index
        seen.append([[int(row), zlib.crc32(picture.numpy().tobytes())] for row, picture in zip(rows, cam)])
        return {"loss": super().forward(index[:, None].float()).mean(), "logits": index.float()}

class WithLoader(transformers.Trainer):
    def get_train_dataloader(self):
        return self.train_dataset.to_dataloader(4, shuffle=True, collate_fn=collate)

    def get_test_dataloader(self, data):
        return data.to_dataloader(4, collate_fn=collate)

def collate(items):
    keys = items[0].keys() & {"index", "cam", "dataset_index"}
    return torch.utils.data.default_collate([{key: item[key] for key in keys} for item in items])

def train(kind, checkpoint=None, workers=0):
    seen.clear()
    mix = ff.Mixture([dataset, dataset], weights=[1, 1], samples=24, augment=ff.Augment(brightness=0.5))
    arguments = transformers.TrainingArguments(
        kind.__name__, num_train_epochs=5, save_steps=7, logging_steps=1, use_cpu=True, report_to=[],
        per_device_train_batch_size=4, per_device_eval_batch_size=4, disable_tqdm=True, label_names=[],
        dataloader_num_workers=workers, dataloader_pin_memory=False,
    )
    trainer = kind(model=Model(1, 1), args=arguments, train_dataset=mix, data_collator=collate)
    before = mix.counters.packets_decoded
    trainer.train(checkpoint and f"{kind.__name__}/checkpoint-{checkpoint}")
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]
    batches = list(seen)
    return {"batches": batches, "rates": rates, "predicted": trainer.predict(odd).predictions[-1].tolist()}

seen = []
for name, kind in {"torch": transformers.Trainer, "ours": WithLoader}.items():
    found[name]["trainer"] = [train(kind), train(kind, 7)]
found["torch"]["trainer"].append(train(transformers.Trainer, 7, workers=1))
tell(accelerator.process_index, found)
dist.barrier()
dist.destroy_process_group()
"""


def test_accelerate_and_hugging_faces_trainer_treat_it_as_torchs(ranks):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers")
    told = ranks(HUGGING_FACE, 2)
    for found in told:
        ours, theirs = found["ours"], found["torch"]
        for loop in ("in order", "shuffled", "sampler"):
            assert [step[:2] for step in ours[loop]] == [step[:2] for step in theirs[loop]]
        assert ours["in order"][:5] == theirs["in order"][:5]
        for at, resumed in zip((7, 10), ours["resumed"]):
            assert [step[2] for step in resumed] == [step[2] for step in ours["shuffled"][at:]]
        assert ours["resumed"][1] == ours["shuffled"][10:]
        assert ours["gathered"] == theirs["gathered"]
        assert found["devices"] == ["meta", "cpu"] and found["unprepared"] == [6, 6]
        assert found["second run"] == [11, 6]
        for whole, *resumed in (ours["trainer"], theirs["trainer"]):
            assert whole["rates"] == theirs["trainer"][0]["rates"] and len(whole["batches"]) == 15
            assert whole["predicted"] == list(range(43))
            for each in resumed:
                assert each == whole | {"batches": whole["batches"][7:]}
    for loop, steps in (("shuffled", 5), ("sampler", 6)):
        epochs = [
            [step[2] for found in told for step in found["ours"][loop][at:][:steps]] for at in (0, steps)
        ]
        assert epochs[0] != epochs[1]
        assert all(set(flat(each)) == set(range(43)) and len(flat(each)) == 44 for each in epochs)
    for name in ("torch", "ours"):
        samples = flat(*(found[name]["trainer"][0]["batches"] for found in told))
        assert {row for row, _ in samples} == {*range(50), *range(100, 150)}
        assert len(set(map(tuple, samples))) == len(samples) == 120


FABRIC = """
import lightning as L
from torch.utils.data import DataLoader, RandomSampler
from framefeed import executor
os.environ["FRAMEFEED_HELPERS"] = "0"
fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
found = {}
for name, loader in {
    "torch": DataLoader(dataset, 8, shuffle=True),
    "ours": dataset.to_dataloader(8, shuffle=True),
    "sampler": dataset.to_dataloader(8, sampler=RandomSampler(dataset)),
}.items():
    wrapped = fabric.setup_dataloaders(loader)
    found[name] = [len(wrapped), len(wrapped.dataset), checked(wrapped), checked(islice(wrapped, 1))]
    if name == "ours":
        (resumed := dataset.to_dataloader(8, shuffle=True)).load_state_dict(loader.state_dict())
        loader.set_epoch(1)
        found["resumed"] = [checked(fabric.setup_dataloaders(resumed)), checked(loader)[1:]]

class Policy(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def training_step(self, batch, _):
        self.seen += checked([batch]) + ["collated" in batch]
        return self.layer(batch["timestamp"][:, None]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

found["overfit"] = []
options = {"collate_fn": lambda items: torch.utils.data.default_collate(items) | {"collated": 1}}
ours = dataset.to_dataloader(4, "blocks", block_size=4, **options)
for loader in DataLoader(dataset, 4, True, **options), ours:
    L.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, overfit_batches=2, logger=False,
        enable_progress_bar=False, enable_checkpointing=False, enable_model_summary=False,
    ).fit(policy := Policy(), loader)
    found["overfit"].append(policy.seen)
os.sched_getaffinity, executor._cgroup_cores = lambda _: range(12), lambda: 12
found["cores"] = executor.default_parallelism()
tell(fabric.global_rank, found)
fabric.barrier()
"""


def test_fabric_and_overfit_batches_take_it_and_ranks_divide_the_cores(ranks):
    pytest.importorskip("lightning")
    told = ranks(FABRIC, 2, with_torchrun=False)
    for name in ("torch", "ours", "sampler"):
        assert flat(*(found[name][2] for found in told)) == list(range(50))
        assert all(found[name][:2] == [4, 50] and found[name][3] != found[name][2][:1] for found in told)
    for found in told:
        assert found["resumed"][0] == found["resumed"][1]
        assert found["overfit"][0] == found["overfit"][1] and len(found["overfit"][0]) == 8
        assert found["cores"] == 6


def test_to_everyone_else_it_is_a_plain_loader(painted, torch):
    loader = pickle.loads(pickle.dumps((dataset := read(painted)).to_dataloader(4)))
    assert not isinstance(loader, torch.utils.data.DataLoader) and not hasattr(loader, "collate_fn")
    assert type(loader.dataset) is type(dataset) and not loader.sampler and not loader.batch_sampler
