import json
import sys

import click

from ggufleet.errors import RequestError
from ggufleet.modelfile import read_model
from ggufleet.modelfile.vocabulary import read_vocabulary
from ggufleet_cli.flags import find_model, flag, log_flag, model_argument
from ggufleet_coordinator.text.tokenizer import Tokenizer


@click.command()
@model_argument()
@flag("--json", "as_json", is_flag=True, help="Print a JSON list of ids, not a token a line.")
@log_flag()
def tokenize(model: str, as_json: bool) -> None:
    """Turn standard input, as UTF-8, into MODEL's token ids.

    No BOS is added, and control tokens are parsed. A file with only a vocabulary will do.
    """
    tokenizer = Tokenizer(read_vocabulary(read_model(find_model(model))))
    try:
        text = sys.stdin.buffer.read().decode()  # As bytes, or line ends would be translated.
    except UnicodeDecodeError as error:
        raise RequestError(f"the input is not UTF-8 at byte {error.start}; convert it") from None
    ids = tokenizer.encode(text, add_bos=False, parse_control=True)
    if as_json:
        click.echo(json.dumps(ids))
    else:
        spellings = tokenizer.vocabulary.tokens
        click.echo("".join(f"{id}\t{spellings[id]!r}\n" for id in ids).encode(), nl=False)
