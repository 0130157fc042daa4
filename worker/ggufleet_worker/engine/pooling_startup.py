"""Takes a worker from an embedding or reranking model's file to an engine that is ready to run."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.metadata import version

from ggufleet.modelfile import ModelFile
from ggufleet.modelfile.vocabulary import read_vocabulary
from ggufleet.v1.worker_pb2 import Hello, PoolingModel, PoolingType
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.devices import open_pooling_backend
from ggufleet_kernels.processor import uses_cpu
from ggufleet_worker.engine.pooling import PoolingEngine
from ggufleet_worker.engine.startup import describe_arithmetic, describe_stages, timed
from ggufleet_worker.model.encoder import Encoder
from ggufleet_worker.model.load_encoder import load_encoder
from ggufleet_worker.settings import WorkerSettings
from ggufleet_worker.telemetry.sensors import Sensors

log = logging.getLogger(__name__)

_CPU_BATCH_TOKENS = 512  # A CPU gains nothing by longer steps, and short requests wait behind them.
_FOR_GENERATING = "chat_template", "draft_model", "gpu_layers", "cpu_experts"


def pooling_capacity(model: Encoder, settings: WorkerSettings) -> Capacity:
    return Capacity(
        context=model.context,
        batch_tokens=settings.max_batch_tokens,
        sequences=min(settings.max_sequences, settings.max_batch_tokens),
        memory_fraction=settings.memory_fraction,
    )


@contextmanager
def open_pooling_engine(settings: WorkerSettings, file: ModelFile) -> Iterator[PoolingEngine]:
    """As `open_engine`. Settings of the KV cache and of generating do not apply."""
    seconds: dict[str, float] = {}
    with timed(seconds, "read"):
        vocabulary = read_vocabulary(file)
        model = load_encoder(file, len(vocabulary.tokens), settings.context)
        fingerprint = file.fingerprint  # now: the upload lets go of the pages it reads
    capacity = pooling_capacity(model, settings)
    for name in _FOR_GENERATING:
        if getattr(settings, name) != getattr(WorkerSettings, name):
            log.warning("ignoring --%s: this model embeds or reranks", name.replace("_", "-"))

    with closing(open_pooling_backend(settings.device, settings.threads)) as backend:
        processors = backend.processors
        if uses_cpu(processors):
            capacity = replace(capacity, batch_tokens=min(capacity.batch_tokens, _CPU_BATCH_TOKENS))
        with timed(seconds, "compile"):
            backend.compile(model.forward, capacity)
        with timed(seconds, "upload"):
            backend.upload()
        with timed(seconds, "warm_up"):
            backend.warm_up()
        hello = Hello(
            version=version("ggufleet"),
            device=backend.description,
            model=settings.name or file.name,
            fingerprint=fingerprint,
            architecture=file.architecture,
            context_length=model.context,
            max_sequences=capacity.sequences,
            vocabulary=vocabulary,
            instance=secrets.token_hex(16),
            arithmetic=describe_arithmetic(processors, "no"),
            pooling=PoolingModel(
                type=PoolingType.Value(f"POOLING_TYPE_{model.pooling.name}"),
                width=model.result_width,
                batch_tokens=capacity.batch_tokens,
            ),
        )
        log.info(
            "loaded %s on %s, with %s pooling of inputs of up to %d tokens: %s",
            hello.model,
            hello.device,
            model.pooling.name.lower(),
            hello.context_length,
            describe_stages(seconds),
        )
        with closing(Sensors(backend)) as sensors:
            yield PoolingEngine(backend, hello, sensors, seconds)
