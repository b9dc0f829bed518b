"""The `shardstep` command."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Callable
from fractions import Fraction

from tqdm import tqdm

from ._checkpoint.files.blocks import Meter
from ._checkpoint.files.folder import Folder
from ._checkpoint.files.reader import Reader
from ._checkpoint.format.manifest import Manifest
from ._checkpoint.tools import describe, export, offline
from ._core import Error, build_info
from ._errors import quoted

_PATIENCE = 0.3  # Seconds before a terminal shows a progress bar.
_EXAMPLES = {
    "info": "shardstep info",
    "inspect": "shardstep inspect runs/latest",
    "verify": "shardstep verify runs/latest",
    "reshard": "shardstep reshard runs/latest runs/for-six --world-size 6",
    "export": "shardstep export runs/latest model.safetensors",
}


def _info(_: argparse.Namespace) -> None:
    info = build_info()
    built = f"CUDA {info['cuda_version']} for {info['cuda_architectures']}"
    print(f"shardstep {info['version']}")
    print(f"cpu: {info['cpu_threads']} threads")
    print(f"cuda: {built if info['cuda'] else 'not built'}")
    for gpu in info["devices"]:
        (major, minor), size = gpu["capability"], gpu["memory_bytes"] / 2**30
        print(f"{gpu['device']}: {gpu['name']}, sm_{major}{minor}, {size:.0f} GiB")
    if not info["devices"]:
        print(f"no GPU: {info['device_problem']}")
    for name, path in info["libraries"].items():
        print(f"{name}: {path or 'not found: ' + info['library_problems'][name]}")


def _read(
    args: argparse.Namespace, work: Callable[[Reader, offline.Meters], list[str]]
) -> Manifest:
    """Do some work on the source under a progress bar, and print its warnings."""
    with contextlib.ExitStack() as stack:

        def meter(title: str, total: int) -> Meter:
            stack.close()  # The bar of the work before.
            bar = tqdm(
                None,
                title,
                total,
                leave=False,
                disable=None,
                delay=_PATIENCE,
                unit="B",
                unit_scale=True,
            )
            return stack.enter_context(bar).update

        with contextlib.closing(Reader(Folder(args.command, args.source))) as reader:
            warnings = work(reader, meter)
    for warning in warnings:
        print(f"shardstep {args.command}: warning: {warning}", file=sys.stderr)
    return reader.manifest


def _inspect(args: argparse.Namespace) -> None:
    for line in describe.lines_of(Folder(args.command, args.source).read()):
        print(line)


def _verify(args: argparse.Namespace) -> None:
    manifest = _read(args, offline.verify_for_resuming)
    print(f"{quoted(args.source)} is whole: {describe.files_text(manifest)}")


def _reshard(args: argparse.Namespace) -> None:
    target = Folder(args.command, args.target)
    _read(args, lambda reader, meters: offline.reshard(reader, target, args.world_size, meters))
    print(f"wrote {quoted(args.target)} for world size {args.world_size}")


def _export(args: argparse.Namespace) -> None:
    def work(reader: Reader, meters: offline.Meters) -> list[str]:
        return export.export(reader, args.target, args.dtype, args.max_shard_size, meters)

    manifest = _read(args, work)
    if manifest.left_out is None:
        print("no model was known when it was saved, so this has the optimizer's weights alone")
    print(f"wrote {quoted(args.target)} with {len(manifest.parameters)} weights")


def _size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMGT])(I?))?B?", text.upper())
    if found:
        base, power = 1024 if found[3] else 1000, " KMGT".index(found[2] or " ")
        if (size := int(Fraction(found[1]) * base**power)) > 0:
            return size
    raise argparse.ArgumentTypeError(
        f"{quoted(text)} is no size, expected one such as 5GB or 512MiB"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shardstep",
        description="The guarded AdamW and Muon step. No command needs a GPU or torch.",
        epilog="examples:\n  " + "\n  ".join(_EXAMPLES.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")

    def add(
        name: str, run: Callable[[argparse.Namespace], None], purpose: str, source: str = "DIR"
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            epilog=f"example:\n  {_EXAMPLES[name]}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(run=run)
        if source:
            command.add_argument("source", metavar=source, help="a checkpoint's directory")
        return command

    add("info", _info, "show this build, and the GPUs and libraries that it finds", "")
    add("inspect", _inspect, "show what a checkpoint holds, from its manifest alone")
    add("verify", _verify, "check every byte of a checkpoint")
    reshard = add("reshard", _reshard, "write a checkpoint again, cut for N ranks", "SRC")
    reshard.add_argument("target", metavar="DST", help="the directory to write, which may be SRC")
    reshard.add_argument(
        "--world-size",
        type=int,
        required=True,
        metavar="N",
        help="any number of ranks can still load it",
    )
    whole = add("export", _export, "write the whole weights as safetensors")
    whole.add_argument("target", metavar="FILE", help="replaced if it exists")
    whole.add_argument(
        "--dtype",
        choices=export.DTYPES,
        default="float32",
        help="float32 (the default) gives trained weights' masters, and stored their own bits",
    )
    whole.add_argument(
        "--max-shard-size",
        type=_size,
        metavar="SIZE",
        help="such as 5GB: make FILE a folder of numbered files, with Hugging Face's index",
    )
    return parser


def main() -> None:
    args = _parser().parse_args()
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args.run(args)
        sys.stdout.flush()
    except Error as error:
        text = str(error).removeprefix(f"{args.command}: ")
        sys.exit(f"shardstep {args.command}: {text if text.isprintable() else ascii(text)[1:-1]}")
    except KeyboardInterrupt:
        print(f"shardstep {args.command}: interrupted", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # As under `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
