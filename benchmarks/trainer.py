"""Hugging Face's Trainer with `attach`: beside the stock one, and on 8 B parameters in 24 GB."""

import functools
import gc
import itertools
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import shardstep.torch as sst
from checkpoint import resident, watching
from timing import Call, free_bytes, header, row, wait

# Width, hidden, blocks, heads, key/value heads, vocabulary, and whether the head is tied.
Sizes = tuple[int, int, int, int, int, int, bool]
SMALL: dict[str, Sizes] = {
    "135 M": (576, 1536, 30, 9, 3, 49152, True),
    "1.2 B": (2048, 8192, 16, 32, 8, 128256, True),
}
LARGE: Sizes = 4096, 14336, 32, 32, 8, 128256, False
TOKENS, STEPS, GPU_LIMIT = 4096, 42, int(22.5 * 2**30)
_BESIDE_TORCH = 5 << 28  # Of the limit: CUDA's context and its libraries.


def _trainer(sizes: Sizes, dtype: torch.dtype, folder: str, **settings: Any) -> Any:
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    keys = *names, "num_key_value_heads", "vocab_size", "tie_word_embeddings"
    config = transformers.LlamaConfig(**dict(zip(keys, sizes, strict=True)), use_cache=False)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    ids = torch.randint(1000, (128, TOKENS // 2))
    samples = [{"input_ids": each, "labels": each} for each in ids]
    batches = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    args = transformers.TrainingArguments(folder, learning_rate=1e-5, **batches, **settings)
    trainer = transformers.Trainer(model, args, train_dataset=samples, eval_dataset=samples[:4])
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _seconds_a_step(
    trainer: Any, checkpoint: str | None = None, between: Call = lambda: None
) -> float:
    """The clock stands while `between` runs."""
    starts, ends = list[float](), list[float]()

    def mark(*_: object, **__: object) -> None:
        wait()
        ends.append(time.perf_counter())
        between()
        starts.append(time.perf_counter())

    (callback := transformers.TrainerCallback()).on_step_end = mark
    trainer.add_callback(callback)
    trainer.train(checkpoint)
    return statistics.median(b - a for a, b in zip(starts[:-1], ends[1:], strict=True))


def _in_turns(trainers: Sequence[Any]) -> list[float]:
    """Each makes one step in its turn, since a host's speed drifts within seconds."""
    turns = [threading.Semaphore(index == 0) for index in range(len(trainers))]

    def train(index: int) -> float:
        own, following = turns[index], turns[(index + 1) % len(turns)]

        def hand_over() -> None:
            following.release()
            own.acquire()

        own.acquire()
        try:
            return _seconds_a_step(trainers[index], between=hand_over)
        finally:
            following.release(STEPS + 1)

    with ThreadPoolExecutor(len(trainers)) as pool:
        return list(pool.map(train, range(len(trainers))))


def _small(sizes: Sizes, dtype: torch.dtype, folder: str, steps: int, attached: bool) -> Any:
    settings = {"max_steps": steps, "save_strategy": "no", "bf16": dtype == torch.float32}
    trainer = _trainer(sizes, dtype, folder, **settings)
    return sst.attach(trainer) if attached else trainer


def _peak_gib(make: Callable[[], Any]) -> float:
    gc.collect()
    trainer = make()
    torch.cuda.reset_peak_memory_stats()
    trainer.train()
    return torch.cuda.max_memory_allocated() / 2**30


def table() -> None:
    header("a Trainer iteration", "ms, stock", "attached", "GiB, stock", "attached")
    for (name, sizes), dtype in itertools.product(SMALL.items(), (torch.float32, torch.bfloat16)):
        with tempfile.TemporaryDirectory() as folder:
            make = functools.partial(_small, sizes, dtype, folder)
            peaks = [_peak_gib(functools.partial(make, 2, attached)) for attached in (False, True)]
            gc.collect()
            seconds = _in_turns([make(STEPS, attached) for attached in (False, True)])
        title = f"{name}, {'float32 under autocast' if dtype == torch.float32 else 'bfloat16'}"
        row(title, *(f"{each:.1f}" for each in (1e3 * seconds[0], 1e3 * seconds[1], *peaks)))


def _anonymous_bytes() -> int:
    """The resident size without mapped files, which the kernel can drop."""
    held, of_files = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (held - of_files) * os.sysconf("SC_PAGE_SIZE")


def _large_run(folder: str, resumes: bool) -> None:
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((GPU_LIMIT - _BESIDE_TORCH) / total)
    settings = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    steps = {"max_steps": 6, "save_strategy": "no"} if resumes else {"max_steps": 3}
    before, rises, training = _anonymous_bytes(), list[float](), list[int]()
    with watching(_anonymous_bytes, rises):
        trainer = _trainer(LARGE, torch.bfloat16, folder, **settings, **steps)
        sst.attach(trainer, offload="all", moments="packed", master_bits=24)
        last = f"{folder}/checkpoint-3" if resumes else None
        seconds = _seconds_a_step(trainer, last, lambda: training.append(resident()))
        loss = trainer.evaluate()["eval_loss"]
    gpu = total - free_bytes() - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()
    sizes = (each / 2**30 for each in (gpu, max(training), before + rises[0] * 2**20))
    title = (
        "resumed, three more steps, evaluation" if resumes else "three steps, a save, evaluation"
    )
    row(title, *(f"{each:.2f}" for each in (seconds, *sizes, loss)))


def large_table() -> None:
    """It needs a card that nothing else uses, this process included, and 40 GB of disk."""
    memory = "GPU GiB", "host GiB in a step", "at most"
    header("8 B parameters under Trainer", "s a step", *memory, "loss")
    with tempfile.TemporaryDirectory() as folder:
        for resumes in False, True:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pool.submit(_large_run, folder, resumes).result()
