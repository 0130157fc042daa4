"""Runs token lists through any back end, with no scheduler in between."""

from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice, pairwise, zip_longest

import numpy as np

from ggufleet.modelfile import read_model
from ggufleet.sampling import make_sampling
from ggufleet.step import NO_SLOT, PAGE_TOKENS, STATE, Step
from ggufleet_kernels.backend import Capacity
from ggufleet_worker.model import load_model


def read(path, context=None):
    """The model at `path`, with every token of its vocabulary usable."""
    file = read_model(path)
    return load_model(file, np.ones(len(file.metadata["tokenizer.ggml.tokens"]), bool), context)


@dataclass
class Tables:
    """A sequence's memory, where the model has more than one page table or has recurrent state."""

    pages: dict  # by window
    slot: int | None
    settled: int = 0

    def state(self, start, end):
        """The STATE of its next run. It lags by 0 to 11 tokens, so that runs replay some."""
        position = self.settled if start else 0
        self.settled = max(position, end - end * 5 % 12, 1)
        source = self.slot if start else NO_SLOT
        return source, position, self.slot, self.settled, [(NO_SLOT, NO_SLOT)] * 3


def make_step(runs, sampled_rows=None, sampling=None, **arrays):
    """A Step from (tokens, start, page table) runs. By default every row is sampled, greedily."""
    tokens, starts, tables = zip(*runs, strict=True)
    counts = [len(run) for run in tokens]
    rows = np.array(range(sum(counts)) if sampled_rows is None else sampled_rows, np.int32)
    if sampling is None:
        sampling = make_sampling(len(rows))
    if isinstance(tables[0], Tables):
        arrays = _memory_of(tables, starts, counts) | arrays
    else:
        offsets = np.cumsum([0, *map(len, tables[:-1])], dtype=np.int32)
        arrays |= {"pages": np.concatenate(tables).astype(np.int32), "page_offsets": offsets}
    return Step(
        tokens=np.concatenate(tokens).astype(np.int32),
        counts=np.array(counts, np.int32),
        starts=np.array(starts, np.int32),
        sampled_rows=rows,
        sampling=sampling,
        **arrays,
    )


def _memory_of(tables, starts, counts):
    """As the scheduler does, this leaves out the pages before each window."""
    pages, offsets = [], {window: [] for window in tables[0].pages}
    for window, own in offsets.items():
        for table, start in zip(tables, starts, strict=True):
            first = max(start - window + 1, 0) // PAGE_TOKENS if window else 0
            own.append(len(pages) - first)
            pages += table.pages[window][first:]
    offsets = {window: np.array(own, np.int32) for window, own in offsets.items()}
    memory = {
        "pages": np.array(pages, np.int32),
        "page_offsets": next(iter(offsets.values())),
        "window_offsets": {window: own for window, own in offsets.items() if window},
    }
    if tables[0].slot is not None:
        runs = zip(tables, starts, counts, strict=True)
        states = [table.state(start, start + count) for table, start, count in runs]
        memory["states"] = np.array(states, STATE)
    return memory


@contextmanager
def drive(
    backend, model, drafter=None, *, batch_tokens=256, sequences=256, kv_tokens=4096, **capacity
):
    """Start `backend` on `model`, yield a Driver, and close the back end afterwards."""
    with closing(backend):
        capacity = Capacity(model.context, batch_tokens, sequences, kv_tokens, **capacity)
        backend.compile(model.forward, capacity, drafter)
        backend.upload()
        yield Driver(backend, backend.warm_up())


class Driver:
    """Each call scatters its sequences anew over pages that earlier calls have left dirty."""

    def __init__(self, backend, layout):
        self.backend = backend
        self.layout = layout
        self._random = np.random.default_rng(0)

    def page_tables(self, lengths):
        """A page table, or else Tables, for a sequence of each length. No memory is shared."""
        layout, lengths = self.layout, list(lengths)
        needed = sum(layout.blocks_for(length, length) for length in lengths)
        assert needed <= layout.blocks, "these sequences need a larger kv_tokens"
        blocks = iter(self._random.permutation(layout.blocks).tolist())
        slots = iter(self._random.permutation(layout.state_slots).tolist() or [None] * needed)

        def pages(group, length):
            own = islice(blocks, group.blocks_for(length, length))
            return [block * group.pages + i for block in own for i in range(group.pages)]

        if len(layout.groups) == 1 and not (layout.state_slots or layout.groups[0].window):
            return [np.array(pages(layout.groups[0], length)) for length in lengths]
        return [
            Tables({group.window: pages(group, length) for group in layout.groups}, next(slots))
            for length in lengths
        ]

    def run(self, step):
        """The step's PROPOSAL records and logits."""
        self.backend.submit(step)
        return self.backend.collect(), self.backend.logits().copy()

    def logits(self, sequences, chunks=None, *, every_row=True):
        """For each sequence, [position, token] logits, or [token] at its end if not `every_row`.

        The sequences advance together. `chunks[i]` lists the lengths of sequence i's runs, and is
        repeated as needed; by default each sequence is one run. A step must fit `batch_tokens`,
        and its sampled rows `sequences`.
        """
        tables = self.page_tables([len(tokens) for tokens in sequences])
        chunks = chunks or [[len(tokens)] for tokens in sequences]
        plans = [_spans(len(s), sizes) for s, sizes in zip(sequences, chunks, strict=True)]
        found = [[] for _ in sequences]
        for spans in zip_longest(*plans):
            live = [(i, *span) for i, span in enumerate(spans) if span]
            rows = [(i, position) for i, start, end in live for position in range(start, end)]
            sampled = [
                row
                for row, (i, position) in enumerate(rows)
                if every_row or position == len(sequences[i]) - 1
            ]
            runs = [(sequences[i][start:end], start, tables[i]) for i, start, end in live]
            _, logits = self.run(make_step(runs, sampled))
            for row, values in zip(sampled, logits, strict=True):
                found[rows[row][0]].append(values)
        return [np.array(rows if every_row else rows[0]) for rows in found]

    def generate(self, prompts, count):
        """Decode greedily in one batch: [prompt, count] tokens, [prompt, count, token] logits."""
        tables = self.page_tables([len(prompt) + count for prompt in prompts])
        runs = [(prompt, 0, table) for prompt, table in zip(prompts, tables, strict=True)]
        tokens, logits = [], []
        for _ in range(count):
            last_rows = np.cumsum([len(run) for run, _, _ in runs]) - 1
            proposals, step_logits = self.run(make_step(runs, last_rows))
            tokens.append(proposals["guess"].copy())
            logits.append(step_logits)
            runs = [
                ([token], start + len(run), table)
                for token, (run, start, table) in zip(tokens[-1], runs, strict=True)
            ]
        return np.stack(tokens, axis=1), np.stack(logits, axis=1)


def log_softmax(logits):
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _spans(length, sizes):
    edges = [0]
    for size in cycle(sizes):
        if edges[-1] == length:
            return pairwise(edges)
        edges.append(min(edges[-1] + size, length))
