"""Jobs for test_frameworks.py, each with one slow stage. Usage: framework_jobs.py FRAMEWORK [wrap]

Each rank writes its losses and sample indices to history-RANK.json.
"""

import io
import itertools
import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

# These jobs keep Python's default start method. The others use "fork", whose workers do not import torch again.
FORKSERVER_JOBS = {"hf_streaming", "soundfile"}
history = []


def wrap_if_requested(loader):
    if "wrap" not in sys.argv:
        return loader
    import dldoctor

    return dldoctor.wrap(loader)


def list_photo_paths():
    return sorted(map(str, Path("photos").glob("*/*.png")))


def extract_features(image):
    return torch.from_numpy(np.array(image.crop((0, 0, 8, 8)))).float().flatten()[:4] / 255


class PhotoDataset(Dataset):
    """A dataset whose slow stage is decode."""

    def __init__(self):
        self.paths = list_photo_paths()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return {"features": extract_features(Image.open(self.paths[index])) + torch.rand(4), "labels": index}


class ValidationDataset(PhotoDataset):
    def __len__(self):
        return 6


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 1)

    def forward(self, features, labels):
        loss = self.linear(features.float().flatten(1)[:, :4]).pow(2).mean()
        if not torch.compiler.is_compiling():
            history.append([loss.item(), labels.tolist()])
        return {"loss": loss}


def train_model(batches, model=None):
    if model is None:
        model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in batches:
        optimizer.zero_grad()
        output = model(**batch) if isinstance(batch, dict) else model(*batch)
        output["loss"].backward()
        optimizer.step()


def create_loader(dataset, num_workers=1, loader_class=DataLoader, **options):
    return wrap_if_requested(loader_class(dataset, batch_size=2, num_workers=num_workers, **options))


def run_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    lightning.seed_everything(0, workers=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), create_loader(PhotoDataset(), shuffle=True), DataLoader(ValidationDataset()))


def run_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, loader = accelerator.prepare(Model(), create_loader(PhotoDataset(), shuffle=True))
    train_model(loader, model)
    train_model(wrap_if_requested(loader), model)


def run_hf_trainer():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "output",
        use_cpu=True,
        ddp_backend="gloo",
        dataloader_num_workers=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        eval_strategy="epoch",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    Trainer(Model(), arguments, train_dataset=PhotoDataset(), eval_dataset=ValidationDataset()).train()


def create_hf_dataset():
    import datasets

    paths = list_photo_paths()
    columns = {"image": paths, "labels": list(range(len(paths)))}
    return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())


def blur_pixels(pixels):
    for _ in range(6):
        pixels = (pixels + np.roll(pixels, 1, 0) + np.roll(pixels, 1, 1)) / 3
    return pixels


def blur_rows(rows):
    features = [blur_pixels(np.asarray(image))[:2, :2] / 255 for image in rows["image"]]
    return {"features": features, "labels": rows["labels"]}


def run_hf_with_transform():
    train_model(create_loader(create_hf_dataset().with_transform(blur_rows), shuffle=True))


def extract_row_features(row):
    return {"features": extract_features(row["image"])}


def run_hf_streaming():
    stream = create_hf_dataset().to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=4)
    train_model(create_loader(stream.map(extract_row_features, remove_columns="image"), num_workers=2))


def run_webdataset():
    import webdataset

    with webdataset.TarWriter("shard.tar") as shard:
        for index, path in enumerate(list_photo_paths()):
            shard.write({"__key__": str(index), "png": Path(path).read_bytes(), "cls": index})
    samples = webdataset.WebDataset("shard.tar", shardshuffle=False).decode("pil").to_tuple("png", "cls")
    batches = samples.map_tuple(extract_features, None).batched(2)
    train_model(wrap_if_requested(webdataset.WebLoader(batches, batch_size=None, num_workers=1)))


def run_timm():
    import timm.data

    loader = timm.data.create_loader(
        timm.data.ImageDataset("photos"),
        input_size=32,
        batch_size=2,
        num_workers=1,
        collate_fn=timm.data.FastCollateMixup(num_classes=2),
        is_training=True,
        device=torch.device("cpu"),
        use_multi_epochs_loader=True,
    )
    train_model(wrap_if_requested(loader))
    history.append(loader.mixup_enabled)


def run_torchdata_resume():
    from torchdata.stateful_dataloader import StatefulDataLoader

    interrupted = create_loader(PhotoDataset(), loader_class=StatefulDataLoader, shuffle=True)
    resumed = create_loader(PhotoDataset(), loader_class=StatefulDataLoader, shuffle=True)
    train_model(itertools.islice(interrupted, 4))
    resumed.load_state_dict(interrupted.state_dict())
    train_model(resumed)


def run_image_folder():
    from torchvision import datasets, transforms

    transform = transforms.Compose([transforms.GaussianBlur(15), transforms.RandomCrop(8), transforms.ToTensor()])
    train_model(create_loader(datasets.ImageFolder("photos", transform), shuffle=True))


def crop_corner(clip):
    return clip[..., :2, :2] / 255


def collate_without_audio(rows):
    return torch.utils.data.default_collate([(row[0], row[-1]) for row in rows])


def run_kinetics():
    from torchvision.datasets import Kinetics

    clips = Kinetics("videos", 4, step_between_clips=4, transform=crop_corner)
    train_model(create_loader(clips, collate_fn=collate_without_audio))


class AugmentedDataset(PhotoDataset):
    def __init__(self, transform):
        super().__init__()
        self.transform = transform
        self.pixels = np.asarray(Image.open(self.paths[0]))

    def __getitem__(self, index):
        return self.transform(image=self.pixels)["image"] / 255, index


def run_albumentations():
    from albumentations import Compose, ElasticTransform, RandomCrop

    transform = Compose([ElasticTransform(p=1), RandomCrop(8, 8)], seed=0)
    train_model(create_loader(AugmentedDataset(transform)))


class AudioDataset(PhotoDataset):
    def __init__(self, encoded_audio):
        super().__init__()
        self.encoded_audio = encoded_audio

    def __getitem__(self, index):
        import soundfile

        waveform, _ = soundfile.read(io.BytesIO(self.encoded_audio))
        return waveform[index : index + 4], index


def run_soundfile():
    import soundfile

    buffer = io.BytesIO()
    soundfile.write(buffer, np.random.uniform(-1, 1, 800_000), 16000, format="FLAC")
    train_model(create_loader(AudioDataset(buffer.getvalue())))


def run_prefetch_generator():
    from prefetch_generator import BackgroundGenerator

    class PrefetchingLoader(DataLoader):
        def __iter__(self):
            return BackgroundGenerator(super().__iter__())

    train_model(create_loader(PhotoDataset(), loader_class=PrefetchingLoader))


def run_torch_compile():
    from torch._dynamo.testing import CompileCounter
    from torch._dynamo.utils import counters

    compile_counter = CompileCounter()
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    @torch.compile(backend=compile_counter)
    def run_step(batch):
        optimizer.zero_grad()
        loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()
        return loss

    for batch in create_loader(PhotoDataset(), num_workers=0):
        history.append(run_step(batch).item())
    history.append([compile_counter.frame_count, sum(counters["graph_break"].values())])


def main():
    framework = sys.argv[1]
    if framework not in FORKSERVER_JOBS:
        torch.multiprocessing.set_start_method("fork")
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    globals()[f"run_{framework}"]()
    Path(f"history-{os.environ.get('LOCAL_RANK', 0)}.json").write_text(json.dumps(history))


if __name__ == "__main__":
    main()
