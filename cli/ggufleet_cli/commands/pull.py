import click

from ggufleet.modelfile import read_model
from ggufleet_cli.flags import find_model, log_flag, model_argument


@click.command()
@model_argument()
@click.argument("others", metavar="[MODEL]...", nargs=-1)
@log_flag()
def pull(model: str, others: tuple[str, ...]) -> None:
    """Download each MODEL, convert it if need be, and print its file's path.

    Any later command with the same HF_HOME then finds it without the network.
    """
    for each in (model, *others):
        path = find_model(each)
        read_model(path)  # A damaged file should fail an image's build, not its first start.
        click.echo(path)
