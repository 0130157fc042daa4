"""Drafters on each back end: what they draw, and that they leave the model's results alone."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from ggufleet.modelfile import read_model
from ggufleet.sampling import ADJUSTMENT, make_sampling, propose
from ggufleet.step import Drafting
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cpu.backend import CpuBackend
from ggufleet_kernels.cuda.attention_tasks import TaskLimits
from ggufleet_kernels.cuda.inputs import StepInputs
from ggufleet_kernels.devices import open_backend
from ggufleet_kernels.draft_passes import NO_DRAFTS, DraftPasses
from ggufleet_kernels.drafter import Drafter
from ggufleet_kernels.lookahead import Lookahead
from ggufleet_worker.model import load_draft_model, load_mtp
from tests.driver import Tables, drive, make_step, read
from tests.families import VARIANTS, write_variant
from tests.tiny import TOKENS, write_tiny_model

F16 = GGMLQuantizationType.F16
LIMITS = {"batch_tokens": 320, "sequences": 16, "state_slots": 8}
TEXT = np.random.default_rng(0).integers(0, 250, 400).tolist()
LANES = [5, 0, 9]
HOT = 6  # At this temperature the noise, which drafts share, makes about half of them right.


def picked(step, rows, tokens):
    """Some of a Lookahead's later rows, as a pass."""
    return replace(
        step,
        tokens=tokens,
        counts=step.counts[rows],
        starts=step.starts[rows],
        page_offsets=step.page_offsets[rows],
        sampled_rows=step.sampled_rows[: len(rows)],
        sampling=step.sampling[rows],
        drafting=Drafting(NO_DRAFTS, step.drafting.lanes[rows]),
    )


class LookingAhead(CpuBackend):
    """Runs a Lookahead where a GPU would, so that it is tested without one."""

    drawn = None

    def compile(self, forward, capacity, drafter=None):
        super().compile(forward, capacity, drafter)
        self.capacity = capacity

    def collect(self):
        step, passes = self._pending[0], partial(DraftPasses, drawn=self.drawn)
        with patch("ggufleet_kernels.cpu.backend.DraftPasses", passes):
            proposals = super().collect()
        self.drawn = None
        if Lookahead.pays(step, self._drafter):
            ahead, results = Lookahead(step, self.capacity), (proposals["guess"], self.drafts())
            self._propose(self._draft_pass, ahead.first, ahead.first_guess)
            for rows, tokens, first_guess in ahead.later_passes(*map(list, results)):
                self._propose(self._draft_pass, picked(ahead.later, rows, tokens), first_guess)
            self.drawn = ahead.drawn
        return proposals


def watch_passes(backend):
    """Returns a dict that gets an MTP block's logits for the last step, by lane and position."""
    found, ahead = {}, {}

    def note(rows, logits, first_guess):
        early = first_guess >= 2 * LIMITS["sequences"]  # a Lookahead's, for the next step
        (ahead if early else found).update(zip(rows, logits[: len(rows)].copy(), strict=True))

    def submit(step):
        found.clear()
        found.update(ahead)
        ahead.clear()
        type(backend).submit(backend, step)

    def on_cpu(runner, step, first_guess):
        proposals = CpuBackend._propose(backend, runner, step, first_guess)
        if first_guess:
            runs = zip(step.drafting.lanes, step.starts, step.counts, strict=True)
            rows = [(lane, start + i) for lane, start, count in runs for i in range(count)]
            note(rows, runner.logits, first_guess)
        return proposals

    def on_gpu(inputs, size, flight, first_guess):
        type(backend._runner)._run_pass(backend._runner, inputs, size, flight, first_guess)
        rows = list(zip(inputs.lanes, inputs.positions, strict=True))
        note(rows, backend._runner.logits(len(rows)), first_guess)

    backend.submit = submit
    if isinstance(backend, CpuBackend):
        backend._propose = on_cpu
    else:
        backend._runner._run_pass = on_gpu
    return found


def step_of(runs, counts, *, temperature=0.8, **drafting):
    """Each run gets its count of rows for drafts. Those are sampled, and the row before them."""
    runs = [([*run, *[0] * n], *rest) for (run, *rest), n in zip(runs, counts, strict=True)]
    ends = np.cumsum([len(run) for run, _, _ in runs])
    rows, keys, positions = [], [], []
    for index in reversed(range(len(runs))):  # so that proposals are not in the order of rows
        run, start, _ = runs[index]
        for back in range(counts[index], -1, -1):
            rows.append(ends[index] - 1 - back)
            keys.append(index)
            positions.append(start + len(run) - back)
    sampling = make_sampling(len(rows), key=keys, position=positions, temperature=temperature)
    arrays = {name: np.array(values, np.int32) for name, values in drafting.items()}
    return make_step(runs, rows, sampling, drafting=Drafting(np.array(counts, np.int32), **arrays))


def draw(logits, key, position, temperature=0.8):
    sampling = make_sampling(key=key, position=position, temperature=temperature)
    return propose(logits[None], sampling)["guess"][0]


class Settled(Tables):
    """Settles recurrent state only up to each run's first token, so that drafts can be dropped."""

    def state(self, start, end):
        return super().state(start, end) if end - start > 8 else self._keeping(start)

    def _keeping(self, start):
        position, self.settled = self.settled, start + 1
        source = self.slot if start else -1
        return source, position, self.slot, self.settled, [(-1, -1)] * 3


def speculate(driver, counts, steps):
    """Yields each run of each step: its sequence, text, drafts and the proposals that count."""
    long, short, new = (Settled(**vars(t)) for t in driver.page_tables([330, 60, 40]))
    # The long prompt crosses a pass of the CPU, a segment of keys, and a step.
    driver.run(step_of([(TEXT[:270], 0, long)], [0], lanes=LANES[:1]))
    runs = [(TEXT[300:314], 0, short), (TEXT[270:290], 270, long)]
    driver.run(step_of(runs, [0, 0], lanes=LANES[1::-1]))

    # With one draft, the short one's first run ends its page.
    texts, tables = [TEXT[:291], TEXT[300:315], [7]], [long, short, new]
    for _ in range(steps):
        runs = [(text[-1:], len(text) - 1, t) for text, t in zip(texts, tables, strict=True)]
        step = step_of(runs, counts, temperature=HOT, lanes=LANES)
        proposals = driver.run(step)[0][step.sampled_rows.argsort()]
        all_drafts = np.split(driver.backend.drafts(), np.cumsum(counts)[:-1])
        own = np.split(proposals, step.counts.cumsum()[:-1])
        for index, (text, drafts, rows) in enumerate(zip(texts, all_drafts, own, strict=True)):
            kept = rows[: 1 + np.cumprod(rows["guess"][:-1] == drafts).sum()]
            yield index, text, drafts, kept
            text += kept["guess"].tolist()


@pytest.mark.parametrize("variant", ["qwen3.5", "qwen3.5-moe"])
def test_an_mtp_blocks_logits_equal_transformers_layers(variant, device, tmp_path):
    pytest.importorskip("transformers")
    from tests.worker.model.mtp import ModelWithMtp

    path = write_variant(tmp_path / "model.gguf", variant, mtp_num_hidden_layers=1)
    oracle, model = ModelWithMtp(VARIANTS[variant] | {"mtp_num_hidden_layers": 1}), read(path)
    backend = LookingAhead() if (variant, device) == ("qwen3.5", "cpu") else open_backend(device)
    with drive(backend, model, load_mtp(read_model(path), model), **LIMITS) as driver:
        found, accepted = watch_passes(backend), set()
        for index, text, drafts, kept in speculate(driver, [3, 1, 4], steps=4):
            lanes = [LANES[index], *[~LANES[index]] * (len(drafts) - 1)]
            ours = np.array([found[lane, len(text) - 1 + j] for j, lane in enumerate(lanes)])
            theirs = oracle.draft_logits(text, drafts)
            assert theirs.std() > 1.5
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.02)
            drawn = [draw(row, index, len(text) + j, HOT) for j, row in enumerate(ours)]
            assert drafts.tolist() == drawn
            accepted.add(len(kept) - 1)
    assert accepted > {0, 1}


@pytest.mark.parametrize("variant", ["qwen3.5", "qwen3.5-moe"])
def test_an_mtp_blocks_drafts_change_no_bit(variant, device, tmp_path):
    path = write_variant(tmp_path / "model.gguf", variant, mtp_num_hidden_layers=1)
    model = read(path)

    def decode(drafter, counts, steps):
        found = [[], [], []]
        with drive(open_backend(device), model, drafter, **LIMITS) as driver:
            for index, _, _, kept in speculate(driver, counts, steps):
                found[index] += [(row["guess"], row["logprob"].tobytes()) for row in kept]
        return found

    drafted = decode(load_mtp(read_model(path), model), [3, 1, 7], steps=5)
    assert min(map(len, drafted)) > 5
    plain = decode(None, [0, 0, 0], steps=max(map(len, drafted)))
    assert drafted == [whole[: len(own)] for own, whole in zip(drafted, plain, strict=True)]


def lookahead_after(starts, counts, accepted):
    """Returns a Lookahead whose runs have so many drafts accepted, and its later passes."""
    runs = [([1], start, [0, 1, 2]) for start in starts]
    step = step_of(runs, counts, lanes=LANES[: len(runs)])
    ahead = Lookahead(step, Capacity(context=44, batch_tokens=32, sequences=16))
    by_row = [
        int(i < n) for count, n in zip(counts, accepted, strict=True) for i in range(count + 1)
    ]
    guesses = np.array(by_row)[step.sampled_rows].tolist()
    return ahead, list(ahead.later_passes(guesses, [1] * sum(counts)))


@pytest.mark.parametrize(
    ("start", "count", "accepted", "early", "late"),
    [
        (5, 3, 0, [6, 7, 8], []),
        (5, 3, 3, [9, 10, 11], []),
        (5, 1, 1, [7], []),
        (5, 5, 2, [8, 9, 10], [11, 12]),
        (2, 7, 5, [8, 9], [10, 11, 12, 13, 14]),  # The scheduler would have room for only two.
        (12, 3, 1, [14, 15], [16]),  # the end of its pages
        (12, 3, 3, [], [16, 17, 18]),
        (40, 3, 2, [43], [44, 45]),  # and of the context
    ],
)
def test_a_lookahead_leaves_the_next_step_only_the_passes_that_it_could_not_make(
    start, count, accepted, early, late
):
    ahead, later = lookahead_after([start], [count], [accepted])
    assert [ahead.later.starts[each.rows[0]] for each in later] == early[1:]

    def passes(start):
        step = step_of([([1], start, [0, 1, 2])], [count], lanes=LANES[:1])
        each = DraftPasses(step, Drafter(print, print), 16, None, ahead.drawn)
        return [own.starts[0] for own, _ in each]

    assert passes(start + 1 + accepted) == late
    assert len(passes(start + accepted)) == count  # as after a rewind


def test_rows_that_were_laid_out_ahead_are_packed_as_they_would_be_alone():
    ahead, passes = lookahead_after([5, 12, 30], [3, 3, 2], [2, 1, 0])
    assert [len(each.rows) for each in passes] == [3, 1]

    def inputs_of(step):
        return StepInputs.of(step, {None: TaskLimits(1, 33)}, 64, with_lanes=True)

    def words(inputs):
        out = np.empty(1000, np.int32)
        return out[: inputs.pack(out, 7, 9)].tolist()

    for rows, tokens, _ in passes:
        alone = inputs_of(picked(ahead.later, rows, tokens))
        assert words(inputs_of(ahead.later).only(rows, tokens)) == words(alone)


def draft_models(folder, served, drafting):
    model = read(write_variant(folder / "model.gguf", served, type=F16))
    if drafting == "tiny":
        path = write_tiny_model(folder / "draft.gguf")
    else:
        path = write_variant(folder / "draft.gguf", drafting, type=F16)
    return model, read(path), load_draft_model(read_model(path), model)


@pytest.mark.parametrize(("served", "drafting"), [("qwen3.5", "gemma-4-e"), ("gemma-4", "tiny")])
def test_a_draft_model_draws_what_it_would_alone_and_changes_no_proposal(
    served, drafting, device, tmp_path
):
    model, alone, drafter = draft_models(tmp_path, served, drafting)
    texts, counts = [TEXT[:281], TEXT[300:331], TEXT[340:361], TEXT[370:381]], [4, 0, 2, 1]

    def decode(driver, drafts=None):
        tables = driver.page_tables([len(text) + 4 for text in texts])
        for text, table in zip(texts, tables, strict=True):
            driver.run(replace(step_of([(text[:-1], 0, table)], [0]), drafting=None))
        runs = [(text[-1:], len(text) - 1, t) for text, t in zip(texts, tables, strict=True)]
        if drafts is not None:
            step = step_of(runs, counts)
            step.tokens[[1, 2, 3, 4, 7, 8, 10]] = drafts
            return driver.run(replace(step, drafting=None))
        # The drafter reads some of the past in a step that drafts nothing, and the rest with it.
        early = {"backlog_starts": [0, 0], "backlog_counts": [270, 10]}
        backlog = texts[0][:270] + texts[3][:10]
        again = [(texts[i][-2:-1], len(texts[i]) - 2, tables[i]) for i in (0, 3)]
        driver.run(step_of(again, [0, 0], backlog=backlog, **early))
        late = {"backlog_starts": [270, 0, 0, 0], "backlog_counts": [10, 5, 20, 0]}
        backlog = texts[0][270:280] + texts[1][:5] + texts[2][:20]
        return driver.run(step_of(runs, counts, backlog=backlog, **late))

    with drive(open_backend(device), model, drafter, **LIMITS) as driver:
        _, logits = decode(driver)
        drafts = driver.backend.drafts()
    with drive(open_backend(device), model, **LIMITS) as driver:
        np.testing.assert_array_equal(logits, decode(driver, drafts)[1])
    with drive(open_backend(device), alone, **LIMITS) as driver:
        for index, own in enumerate(np.split(drafts, np.cumsum(counts)[:-1])):
            for depth, draft in enumerate(own):
                text = texts[index] + own[:depth].tolist()
                (row,) = driver.logits([text], every_row=False)
                assert draft == draw(row, index, len(text))


def test_a_recurrent_model_that_drafts_for_itself_is_right_after_backlogs_and_rewinds(
    device, tmp_path
):
    # With tied embeddings, a random model mostly repeats its input, whatever its state.
    path = write_variant(tmp_path / "model.gguf", "qwen3.5", type=F16, tie_word_embeddings=False)
    model, random = read(path), np.random.default_rng(0)
    with drive(
        open_backend(device), model, load_draft_model(read_model(path), model), **LIMITS
    ) as driver:
        tables = [Settled(**vars(each)) for each in driver.page_tables([330, 70])]
        for texts in ([TEXT[:281], [7]], [TEXT[9:30], TEXT[50:75]]):  # The slots are used again.
            for text, table in zip(texts, tables, strict=True):
                table.settled = 0
                if len(text) > 1:
                    driver.run(replace(step_of([(text[:-1], 0, table)], [0]), drafting=None))
            known = np.zeros(2, int)
            for turn in range(10):
                starts, counts = np.array([len(t) - 1 for t in texts]), random.integers(0, 5, 2)
                # With no drafts it may read nothing, or only a part of what it lacks.
                ends = np.where(counts * turn, starts, random.integers(known, starts + 1))
                counts *= ends == starts
                step = step_of(
                    [(text[-1:], len(text) - 1, t) for text, t in zip(texts, tables, strict=True)],
                    counts,
                    backlog=[*texts[0][known[0] : ends[0]], *texts[1][known[1] : ends[1]]],
                    backlog_starts=known,
                    backlog_counts=ends - known,
                )
                guesses = driver.run(step)[0]["guess"][step.sampled_rows.argsort()]
                own = np.split(guesses, step.counts.cumsum()[:-1])
                assert driver.backend.drafts().tolist() == [*own[0][:-1], *own[1][:-1]]
                kept = random.integers(0, counts + 1)
                for text, drawn, count in zip(texts, own, kept, strict=True):
                    text += [*drawn[:count].tolist(), 11]
                known = ends + np.minimum(kept + 1, counts)


def test_a_model_that_drafts_for_itself_is_right_under_bias_and_cuts(device, tiny_model):
    model = read(tiny_model)
    drafter = load_draft_model(read_model(tiny_model), model)
    # With room for one sequence, there is still a proposal for each draft.
    with drive(open_backend(device), model, drafter, sequences=1, drafts=7) as driver:
        (table,) = driver.page_tables([32])
        behind = {"backlog": TEXT[:20], "backlog_starts": [0], "backlog_counts": [20]}
        step = step_of([([~0], 20, table)], [7], temperature=1.5, **behind)
        step.sampling["top_k"], step.sampling["adjustment_count"] = 5, 3
        biases = np.array([(1, 4, 0, 0), (2, 4, 0, 0), (3, 4, 0, 0)], ADJUSTMENT)
        # The run starts from a guess that the host has not seen.
        driver.backend.submit(step_of([(TEXT[:20], 0, table)], [0]))
        driver.backend.submit(replace(step, adjustments=biases))
        driver.backend.collect()
        assert len(driver.backend.drafts()) == 0
        guesses = driver.backend.collect()["guess"]
        assert driver.backend.drafts().tolist() == guesses[:-1].tolist()
        assert len(set(guesses)) > 2


def test_a_drafter_that_is_not_finite_or_lacks_a_token_fails_nothing(device, tmp_path):
    model = read(write_tiny_model(tmp_path / "model.gguf", padding_rows=5000))
    broken = {"output_norm.weight": np.full(64, np.nan)}
    file = read_model(write_tiny_model(tmp_path / "draft.gguf", tensors=broken))
    padding = len(TOKENS) + 4999
    with drive(open_backend(device), model, load_draft_model(file, model)) as driver:
        (table,) = driver.page_tables([4])
        step = step_of([([padding], 0, table)], [3])
        step.sampling["adjustment_count"] = 1
        step = replace(step, adjustments=np.array([(padding, 1, 0, 0)], ADJUSTMENT))
        proposals, logits = driver.run(step)
        assert driver.backend.drafts().tolist() == [0, 0, 0]
        assert (proposals["guess"] >= 0).all()
        np.testing.assert_array_equal(logits, driver.logits([[padding, 0, 0, 0]])[0])
