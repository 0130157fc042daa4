import shutil
from pathlib import Path

import click

from ggufleet.convert import QUANTS
from ggufleet.convert import convert as convert_folder
from ggufleet.errors import ModelError
from ggufleet.modelfile import read_model
from ggufleet_cli.flags import find_model, flag, log_flag


@click.command()
@click.argument("source")
@click.argument("target", type=Path)
@flag(
    "--quant",
    type=click.Choice(QUANTS, case_sensitive=False),
    default="F16",
    help="The type of the matrices.",
)
@log_flag()
def convert(source: str, target: Path, quant: str) -> None:
    """Write the Llama, Mistral or Granite model in SOURCE as the GGUF file TARGET.

    SOURCE is a folder with config.json, tokenizer.json and safetensors, or hf:OWNER/REPO.
    """
    if not source.startswith("hf:"):
        convert_folder(Path(source), target, quant)
    elif source.count(":") > 1:
        raise click.UsageError("SOURCE takes no :QUANT; give that as --quant")
    else:
        _copy(find_model(f"{source}:{quant}"), target)
    click.echo(f"wrote {target} ({target.stat().st_size / 2**20:,.1f} MiB)", err=True)


def _copy(cached: Path, target: Path) -> None:
    if read_model(cached).integer("split.count", 1) > 1:
        raise ModelError(f"the repository has this model as GGUF parts already; use {cached}")
    partial = Path(f"{target}.partial")
    try:
        shutil.copyfile(cached, partial)
        partial.replace(target)
    except OSError as error:
        raise ModelError(f"cannot write {target}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)
