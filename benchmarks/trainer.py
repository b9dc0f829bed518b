"""Hugging Face's Trainer with `attach`: beside the stock one, and on 8 B parameters in 24 GB."""

import itertools
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers

import shardstep.torch as sst
from timing import free_bytes, header, row, wait

# Width, hidden, blocks, heads, key/value heads, vocabulary, and whether the head is tied.
Sizes = tuple[int, int, int, int, int, int, bool]
SMALL: dict[str, Sizes] = {
    "135 M": (576, 1536, 30, 9, 3, 49152, True),
    "1.2 B": (2048, 8192, 16, 32, 8, 128256, True),
}
LARGE: Sizes = 4096, 14336, 32, 32, 8, 128256, False
TOKENS, TURNS, GPU_LIMIT = 4096, 3, int(22.5 * 2**30)
_BESIDE_TORCH = 5 << 28  # Of the limit: CUDA's context, its libraries, and our staging memory.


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


def _seconds_a_step(trainer: Any, checkpoint: str | None = None) -> float:
    spans: list[float] = []

    def mark(*_: object, **__: object) -> None:
        wait()
        spans.append(time.perf_counter())

    (callback := transformers.TrainerCallback()).on_step_end = mark
    trainer.add_callback(callback)
    trainer.train(checkpoint)
    return statistics.median(b - a for a, b in itertools.pairwise(spans))


def _short_run(sizes: Sizes, dtype: torch.dtype, attached: bool) -> tuple[float, float]:
    """Return an iteration's milliseconds, and the peak GiB."""
    free_bytes()
    with tempfile.TemporaryDirectory() as folder:
        autocast = dtype == torch.float32
        trainer = _trainer(sizes, dtype, folder, max_steps=10, save_strategy="no", bf16=autocast)
        torch.cuda.reset_peak_memory_stats()
        seconds = _seconds_a_step(sst.attach(trainer) if attached else trainer)
    return 1e3 * seconds, torch.cuda.max_memory_allocated() / 2**30


def table() -> None:
    header("a Trainer iteration", "ms, stock", "attached", "GiB, stock", "attached")
    for (name, sizes), dtype in itertools.product(SMALL.items(), (torch.float32, torch.bfloat16)):
        runs = [_short_run(sizes, dtype, attached) for attached in [False, True] * TURNS]
        cells = (statistics.median(run[i] for run in runs[j::2]) for i in (0, 1) for j in (0, 1))
        title = f"{name}, {'float32 under autocast' if dtype == torch.float32 else 'bfloat16'}"
        row(title, *(f"{each:.1f}" for each in cells))


def _large_run(folder: str, resumes: bool) -> None:
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((GPU_LIMIT - _BESIDE_TORCH) / total)
    settings = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    steps = {"max_steps": 6, "save_strategy": "no"} if resumes else {"max_steps": 3}
    trainer = _trainer(LARGE, torch.bfloat16, folder, **settings, **steps)
    sst.attach(trainer, offload="all", moments="packed", master_bits=24)
    seconds = _seconds_a_step(trainer, f"{folder}/checkpoint-3" if resumes else None)
    loss = trainer.evaluate()["eval_loss"]
    gpu = total - free_bytes() - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()
    host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    title = (
        "resumed, three more steps, evaluation" if resumes else "three steps, a save, evaluation"
    )
    row(title, *(f"{each:.2f}" for each in (seconds, gpu / 2**30, host / 2**30, loss)))


def large_table() -> None:
    """It needs a card that nothing else uses, this process included, and 40 GB of disk."""
    header("8 B parameters under Trainer", "s a step", "GPU GiB", "host GiB", "loss")
    with tempfile.TemporaryDirectory() as folder:
        for resumes in False, True:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pool.submit(_large_run, folder, resumes).result()
