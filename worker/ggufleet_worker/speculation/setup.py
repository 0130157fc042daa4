"""Turns a worker's settings into its drafters."""

import logging
from itertools import zip_longest

from gguf import TokenType

from ggufleet.errors import ModelError
from ggufleet.modelfile import ModelFile, read_model
from ggufleet.modelfile.vocabulary import read_vocabulary
from ggufleet.v1.vocabulary_pb2 import Vocabulary
from ggufleet_kernels.drafter import Drafter, DraftInventory
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.processor import Processors, starts_on_gpu, uses_cpu
from ggufleet_worker.model import Model, load_draft_model, load_mtp
from ggufleet_worker.scheduler.scheduler import Limits
from ggufleet_worker.settings import WorkerSettings
from ggufleet_worker.speculation.costs import CPU, GPU, StepCost
from ggufleet_worker.speculation.drafter import DraftSource
from ggufleet_worker.speculation.grammar import GrammarDrafts
from ggufleet_worker.speculation.lookup import Lookup
from ggufleet_worker.speculation.models import DraftModelDrafts, MtpDrafts
from ggufleet_worker.speculation.speculator import Speculator

log = logging.getLogger(__name__)

DRAFTERS = GrammarDrafts.name, Lookup.name, MtpDrafts.name, DraftModelDrafts.name


def load_drafter(
    settings: WorkerSettings, file: ModelFile, vocabulary: Vocabulary, model: Model
) -> Drafter | None:
    """Returns what the back end is to draft with, if anything, or raises a ModelError."""
    mode = settings.speculate
    if settings.splits(len(model.layers)):
        _check_split(settings, model, file)
        return None
    if settings.draft_model and mode in ("auto", "draft"):
        draft = read_model(settings.draft_model)
        if difference := _difference(vocabulary, read_vocabulary(draft)):
            raise ModelError(
                f"the draft model {draft.path} has another vocabulary than {file.path}: "
                f"{difference}; give --draft-model a smaller model of the same series"
            )
        return load_draft_model(draft, model)
    if settings.draft_model:
        log.warning("--speculate %s leaves --draft-model unused", mode)
    if mode == "mtp":
        if drafter := load_mtp(file, model):
            return drafter
        raise ModelError(f"{file.path} has no MTP block that can draft; leave out --speculate mtp")
    try:
        return load_mtp(file, model) if mode == "auto" else None
    except ModelError as error:  # The model itself runs without its block.
        log.warning("the MTP block is left out: %s", error)
        return None


def make_speculator(
    settings: WorkerSettings,
    model: Model,
    drafter: Drafter | None,
    limits: Limits,
    processors: Processors,
) -> Speculator | None:
    if settings.speculate == "off":
        return None
    figures = CPU if uses_cpu(processors) else GPU  # A CPU that has any of the work sets the pace.
    sources: list[DraftSource] = [GrammarDrafts(), Lookup()]
    if drafter:
        # With --cpu-experts, a drafter is still wholly on the GPU.
        cost = StepCost(DraftInventory(drafter), GPU if starts_on_gpu(processors) else CPU)
        if drafter.follows:
            sources.append(MtpDrafts(cost, limits.sequences))
        else:
            sources.append(DraftModelDrafts(cost, limits.batch_tokens))
    if settings.speculate != "auto":
        return Speculator([source for source in sources if source.name == settings.speculate])
    inventory = Inventory()
    model.forward(inventory)
    return Speculator(sources, StepCost(inventory, figures))


def _check_split(settings: WorkerSettings, model: Model, file: ModelFile) -> None:
    """A drafter's passes would have to run on the last stage before a step can enter the first."""
    mode = settings.speculate
    if settings.needs_one_device:
        flag = "--speculate mtp" if mode == "mtp" else "--draft-model"
        raise ModelError(
            f"{flag} needs the whole model on one device, and this one is split; leave it out, "
            "and --speculate auto still drafts from the context"
        )
    if settings.draft_model:
        log.warning("--speculate %s leaves --draft-model unused", mode)
    if mode == "auto" and f"blk.{len(model.layers)}.nextn.eh_proj.weight" in file.tensors:
        log.info("the MTP block is left out, since the model is split")


def _difference(own: Vocabulary, draft: Vocabulary) -> str:
    """Says where two vocabularies first differ. Sizes of one series differ in their padding."""
    pairs = zip_longest(*(zip(each.tokens, each.token_types, strict=True) for each in (own, draft)))
    for id, pair in enumerate(pairs):
        if pair[0] == pair[1] or any(each and each[1] == TokenType.UNUSED for each in pair):
            continue
        if None in pair:
            return f"it has {len(draft.tokens):,} tokens, not {len(own.tokens):,}"
        if pair[0][0] != pair[1][0]:
            return f"its token {id} is {pair[1][0]!r:.40}, not {pair[0][0]!r:.40}"
    return ""
