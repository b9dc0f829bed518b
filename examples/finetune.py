"""Fine-tune a pretrained language model in bfloat16, with Trainer and `sst.attach`."""

import argparse
import resource
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
)
from transformers.trainer_utils import get_last_checkpoint

import shardstep as ss
import shardstep.torch as sst
from corpus import read_documents


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="text or JSON Lines, up to 64 MiB (default: Python's reference)",
    )
    parser.add_argument("--field", default="text", help="of each JSON line (default: text)")
    parser.add_argument("--encoding", help="of the text, if the guess is wrong")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--context", type=int, default=64, metavar="TOKENS")
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--algorithm", choices=["muon", "adamw"], default="muon")
    parser.add_argument("--compact", action="store_true", help="3 bytes of state a parameter")
    parser.add_argument(
        "--offload",
        nargs="?",
        const="all",
        choices=["all", "state"],
        help="to the host's memory; activations are then recomputed",
    )
    parser.add_argument(
        "--output", default="runs/finetune", metavar="DIR", help="save there, and resume from there"
    )
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    parser.add_argument(
        "--no-fuse", dest="fuse", action="store_false", help="hold the logits, as the model does"
    )
    args = parser.parse_args()
    if min(args.steps, args.batch, args.save_every, args.context - 1) < 1:
        parser.error("--steps, --batch and --save-every must be at least 1, and --context 2")
    if not 0 <= args.lr < 1 or Path(args.output).is_file():
        parser.error("--lr must be from 0 to below 1, and --output a folder")
    return args


def main() -> None:
    args = arguments()
    last = get_last_checkpoint(args.output) if Path(args.output).is_dir() else None
    if last and int(last.rpartition("-")[2]) >= args.steps:
        raise SystemExit(f"{last!r} is already there: give more --steps, or another --output")
    documents = read_documents(args.text, args.encoding, args.field)
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot load the model {args.model!r}: {error}") from None
    longest = getattr(model.config, "max_position_embeddings", args.context)
    ids = torch.tensor(
        tokenizer((tokenizer.eos_token or "\n").join(documents), verbose=False)["input_ids"]
    )
    if args.context > min(longest, len(ids) // 2):
        raise SystemExit(
            f"--context is {args.context}, but the model takes {longest} tokens, "
            f"and the text has {len(ids)} for two samples or more"
        )
    samples = [
        {"input_ids": row, "labels": row} for row in ids.unfold(0, args.context, args.context)
    ]
    held_out = min(32, len(samples) // 10 + 1)

    renamed = hasattr(TrainingArguments, "activation_checkpointing")  # In later transformers 5.
    kind = "activation" if renamed else "gradient"
    settings = TrainingArguments(
        args.output,
        learning_rate=args.lr,
        weight_decay=0.1,
        per_device_eval_batch_size=args.batch,
        max_steps=args.steps,
        warmup_steps=args.steps // 10,
        per_device_train_batch_size=args.batch,
        logging_steps=10,
        save_steps=args.save_every,
        save_total_limit=2,
        use_cpu=not ss.build_info()["devices"],
        **({f"{kind}_checkpointing": True} if args.offload else {}),
    )
    trainer = Trainer(
        model,
        settings,
        train_dataset=samples[:-held_out],
        eval_dataset=samples[-held_out:],
        processing_class=tokenizer,
        data_collator=default_data_collator,
    )
    compact = {"moments": "packed", "master_bits": 24} if args.compact else {}
    sst.attach(trainer, args.algorithm, fuse_head=args.fuse, offload=args.offload, **compact)

    before = trainer.evaluate()["eval_loss"]
    trainer.train(last)
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    print(f"held-out loss: {before:.3f} pretrained, {after:.3f} tuned")
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    gpu = torch.cuda.max_memory_allocated() / 2**30
    print(f"peak memory: {gpu:.2f} GiB on the GPU, {host:.2f} GiB on the host")
    print(f"the model is in {args.output!r}, for from_pretrained")


if __name__ == "__main__":
    main()
