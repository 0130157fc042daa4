"""Real embedders and a real reranker in F16, served whole, against sentence-transformers.

They need GGUFLEET_SLOW_TESTS=1 and that package. With GGUFLEET_LLAMA_CPP_SOURCE set to a checkout
of llama.cpp, the files of its converter are checked too. `pytest -s` shows the figures.
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest

from ggufleet import Client
from tests.cli.command import running

pytestmark = pytest.mark.skipif(
    not os.environ.get("GGUFLEET_SLOW_TESTS"), reason="set GGUFLEET_SLOW_TESTS=1"
)

EMBEDDERS = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "Berlin has about 3.7 million inhabitants, and is Germany's largest city.",
    "The NASA rover SpiritOfMars sent its LAST signal in 2010; iPhones didn't EXIST at launch.",
    "Crème brûlée à São Paulo: Zoë's naïve café owner, Ångström, speaks tiếng Việt.",
    "Cafe\u0301 and nai\u0308ve, with combining marks, in İstanbul and on the Straße.",
    "東京は日本の首都です。北京有多少人口? 서울은 한국의 수도입니다.",
    "I love llamas 🦙🦙 and pizza 🍕, 👩\u200d🔬 too!!! :-)",
    "ΟΔΥΣΣΕΥΣ sailed home; Москва стоит на реке.",
    "  tabs\tand\nnewlines,\u00a0odd\u200b spaces,\x07 $5.99+tax <b>x_y</b>  ",
    "a",
    "",
    "How people in big cities get to work: " + "by train, by Bicycle or à pied 🚲 in 東京. " * 28,
]
QUERIES = "How many people live in Berlin?", "CAFÉ desserts 🍮", "日本の首都"


@cache
def expected_vectors(repository):
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(
        repository, device="cpu"
    )
    model.max_seq_length = 512
    return model.encode(TEXTS, normalize_embeddings=True)


@cache
def expected_scores():
    model = pytest.importorskip("sentence_transformers").CrossEncoder(RERANKER, device="cpu")
    pairs = [(query, text) for query in QUERIES for text in TEXTS if text]
    return model.predict(pairs, activation_fn=lambda logits: logits).reshape(len(QUERIES), -1)


@contextmanager
def serving(model, device):
    with (
        running("serve", model, "--device", device, "--port", 0) as serve,
        Client(serve.ready()[0]) as client,
    ):
        yield client


def check_embedder(model, repository, device):
    expected = expected_vectors(repository)
    with serving(model, device) as client:
        vectors = np.asarray(client.embed(TEXTS))
        alone = [client.embed(text).packed for text in TEXTS]
    cosines = (vectors.astype(float) * expected).sum(axis=1)
    print(f"\n{model} on {device}: the least cosine is {cosines.min():.7f}")
    assert cosines.min() >= 0.9999
    assert b"".join(alone) == vectors.tobytes()


@pytest.mark.parametrize("repository", EMBEDDERS)
def test_vectors(repository, device):
    check_embedder(f"hf:{repository}:F16", repository, device)


@pytest.mark.parametrize("repository", EMBEDDERS)
def test_vectors_from_the_files_of_llama_cpps_converter(repository, device, tmp_path):
    from huggingface_hub import snapshot_download

    if not (source := os.environ.get("GGUFLEET_LLAMA_CPP_SOURCE")):
        pytest.skip("set GGUFLEET_LLAMA_CPP_SOURCE")
    folder = snapshot_download(repository, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    path = tmp_path / "model.gguf"
    command = [sys.executable, f"{source}/convert_hf_to_gguf.py", folder, "--outtype", "f16"]
    subprocess.run([*command, "--outfile", path], check=True, capture_output=True)
    check_embedder(path, repository, device)


def test_the_rerankers_order(device):
    expected = expected_scores()
    with serving(f"hf:{RERANKER}:F16", device) as client:
        rankings = [client.rerank(query, filter(None, TEXTS)).results for query in QUERIES]
    for results, logits in zip(rankings, expected, strict=True):
        order = [each.index for each in results]
        scores = np.array([each.relevance_score for each in results])
        error = abs(np.log(scores / (1 - scores)) - logits[order]).max()
        print(f"\n{RERANKER} on {device}: logits are within {error:.4f}")
        assert order == np.argsort(-logits).tolist()
        assert error < 0.03
