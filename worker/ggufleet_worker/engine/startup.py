"""Takes a worker from a model file to an engine that is ready to run."""

import logging
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from hashlib import sha256
from importlib.metadata import version
from itertools import groupby
from operator import itemgetter

from ggufleet.cache_layout import CacheLayout
from ggufleet.errors import DeviceError
from ggufleet.modelfile import ModelFile, read_model
from ggufleet.modelfile.vocabulary import read_vocabulary, sampling_mask
from ggufleet.step import MAX_DRAFTS
from ggufleet.v1.vocabulary_pb2 import Vocabulary
from ggufleet.v1.worker_pb2 import (
    CAPABILITY_BRANCH_POINTS,
    CAPABILITY_GRAMMAR_DRAFTS,
    CAPABILITY_GRAMMAR_RUN_AHEAD,
    Capability,
    Hello,
)
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.devices import open_backend
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.processor import Processors
from ggufleet_kernels.split.holdings import holdings_of
from ggufleet_kernels.split.pipeline import Pipeline
from ggufleet_worker.engine.engine import Engine
from ggufleet_worker.kv_cache.manager import KvCacheManager
from ggufleet_worker.model import Model, load_model
from ggufleet_worker.scheduler.scheduler import Limits, Scheduler
from ggufleet_worker.settings import WorkerSettings
from ggufleet_worker.speculation.setup import load_drafter, make_speculator
from ggufleet_worker.telemetry.sensors import Sensors
from ggufleet_worker.telemetry.step_meter import StepMeter

log = logging.getLogger(__name__)


def read_for_serving(
    settings: WorkerSettings, file: ModelFile | None = None
) -> tuple[ModelFile, Vocabulary, Model, Capacity]:
    """Reads and checks all that needs no device. `file` is the model's, if it has been read."""
    file = file or read_model(settings.model)
    vocabulary = read_vocabulary(file)
    if settings.chat_template is not None:
        vocabulary.chat_template, vocabulary.tool_template = settings.chat_template, ""
    model = load_model(file, sampling_mask(vocabulary), settings.context)
    capacity = Capacity(
        context=model.context,
        batch_tokens=settings.max_batch_tokens,
        sequences=min(settings.max_sequences, settings.max_batch_tokens),
        kv_tokens=settings.kv_tokens,
        memory_fraction=settings.memory_fraction,
        kv_type=settings.kv_type,
        least_kv_tokens=settings.context or 1,
        state_slots=settings.state_slots,
        drafts=0 if settings.speculate == "off" else MAX_DRAFTS,
    )
    return file, vocabulary, model, capacity


@contextmanager
def open_engine(settings: WorkerSettings, file: ModelFile | None = None) -> Iterator[Engine]:
    """Load the model onto its device, and free the device afterwards. No port is opened.

    The calling thread owns the back end, so it is the one that must call `Engine.run`.
    """
    settings = settings.resolved()
    seconds: dict[str, float] = {}
    with timed(seconds, "read"):
        file, vocabulary, model, capacity = read_for_serving(settings, file)
        drafter = load_drafter(settings, file, vocabulary, model)
        fingerprint = _fingerprint(file, settings)  # now: the upload lets go of the pages it reads
    gpu_layers = settings.layers_on_gpus(len(model.layers))
    cpu_experts = settings.cpu_experts and _has_experts(model)
    if settings.cpu_experts and not cpu_experts:
        log.warning("--cpu-experts changes nothing, since %s has no experts", file.name)

    backend = open_backend(settings.device, settings.threads, gpu_layers, cpu_experts)
    with closing(backend):
        limits = Limits(
            capacity.sequences,
            capacity.batch_tokens,
            settings.mixed_batch_tokens,
            samples=capacity.samples,
            stages=len(backend.stages) if isinstance(backend, Pipeline) else 1,
        )
        with timed(seconds, "compile"):
            backend.compile(model.forward, capacity, drafter)
        with timed(seconds, "upload"):
            backend.upload()
        with timed(seconds, "warm_up"):
            layout = backend.warm_up()
        cache = KvCacheManager(layout, limits.batch_tokens, settings.prefix_cache)
        processors = backend.processors
        if (gpu_layers or cpu_experts) and all(each.kind == "cpu" for _, each in processors):
            flag = "--gpu-layers" if gpu_layers else "--cpu-experts"
            log.warning("%s changes nothing, since the whole model is on the CPU", flag)
        speculator = make_speculator(settings, model, drafter, limits, processors)
        hello = Hello(
            version=version("ggufleet"),
            device=backend.description,
            model=settings.name or file.name,
            fingerprint=fingerprint,
            architecture=file.architecture,
            context_length=fit_context(model.context, layout, settings),
            max_sequences=min(limits.sequences, layout.state_slots or limits.sequences),
            vocabulary=vocabulary,
            instance=secrets.token_hex(16),
            arithmetic=describe_arithmetic(processors, settings.kv_type),
            capabilities=_capabilities(layout, settings),
            max_run_ahead=cache.max_run_ahead or 0,
        )
        log.info(
            "loaded %s on %s, with a context of %d and a KV cache of %d tokens: %s",
            hello.model,
            hello.device,
            hello.context_length,
            layout.tokens,
            describe_stages(seconds),
        )
        scheduler = Scheduler(cache, limits, speculator)
        holdings = holdings_of(backend, model.forward)
        meter = StepMeter(hello.model, model.forward, settings.kv_type, holdings)
        with closing(Sensors(backend, holdings)) as sensors:
            yield Engine(backend, scheduler, hello, meter, sensors, seconds, speculator)


def _has_experts(model: Model) -> bool:
    inventory = Inventory()
    model.forward(inventory)
    return bool(inventory.mixtures)


def _fingerprint(file: ModelFile, settings: WorkerSettings) -> str:
    """With another template a file answers differently, so it counts as another file."""
    if settings.chat_template is None:
        return file.fingerprint
    return sha256(ascii((file.fingerprint, settings.chat_template)).encode()).hexdigest()[:16]


def describe_arithmetic(processors: Processors, kv_type: str) -> str:
    """A cut between equal processors changes no bit, and so is left out."""
    (_, first), *later = (next(alike) for _, alike in groupby(processors, itemgetter(1)))
    kind = str(first) + "".join(f" + {each} from layer {layer}" for layer, each in later)
    kernels = os.environ.get("GGUFLEET_CUDA_KERNELS") or "auto"
    return f"{kind}, {kernels} kernels, {kv_type} KV cache, {version('ggufleet')}"


def _capabilities(layout: CacheLayout, settings: WorkerSettings) -> list[Capability.ValueType]:
    snapshots = [CAPABILITY_BRANCH_POINTS] if layout.state_slots and settings.prefix_cache else []
    drafts = [CAPABILITY_GRAMMAR_DRAFTS] if settings.speculate in ("auto", "grammar") else []
    return [*snapshots, CAPABILITY_GRAMMAR_RUN_AHEAD, *drafts]


def fit_context(context: int, layout: CacheLayout, settings: WorkerSettings) -> int:
    """Returns `context`, lowered to what the cache holds unless `settings` asked for it.

    The scheduler can promise progress only if the cache holds any one sequence.
    """
    kv_tokens = layout.longest(context, settings.max_batch_tokens)
    if context == kv_tokens:
        return context
    cure = "--memory-fraction" if settings.kv_tokens is None else "--kv-tokens"
    if settings.context is not None:
        raise DeviceError(
            f"a context of {context} tokens does not fit a KV cache of {kv_tokens}; "
            f"lower --context or raise {cure}"
        )
    log.warning(
        "lowering the context from %d tokens to the %d that the KV cache holds; raise %s for more",
        context,
        kv_tokens,
        cure,
    )
    return kv_tokens


def describe_stages(seconds: dict[str, float]) -> str:
    return ", ".join(f"{stage.replace('_', '-')} {took:.2f} s" for stage, took in seconds.items())


@contextmanager
def timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[stage] = time.perf_counter() - start
