"""The commands that only read or write a file."""

import json
import re

from gguf import GGMLQuantizationType

from ggufleet.hub import DEFAULT_MODEL
from ggufleet.modelfile import read_model
from tests.cli.command import ggufleet
from tests.encoders import write_encoder
from tests.families import write_variant
from tests.ggufleet.convert.folders import write_folder
from tests.tiny import IM_END, TOKENS, write_tiny_model


def rows(out):
    return dict(re.findall(r"^(\w+(?: \w+)?)  +(.*)$", out, re.MULTILINE))


def test_tokenize_keeps_line_ends_and_parses_control_tokens(tiny_model):
    out, _ = ggufleet("tokenize", tiny_model, "--json", input="hello\r\né<|im_end|>".encode())
    assert json.loads(out) == [TOKENS.index("hello"), 13, 10, *"é".encode(), IM_END]
    out, _ = ggufleet("tokenize", input=b"hello!", GGUFLEET_MODEL=str(tiny_model))
    assert out == f"{TOKENS.index('hello')}\t'hello'\n33\t'!'\n"


def test_tokenize_needs_only_a_vocabulary_and_adds_no_bos(shared):
    vocabulary = shared / "tokenizer-vectors/llama-spm.gguf"
    out, _ = ggufleet("tokenize", vocabulary, input=b"Hello world", GGUFLEET_JSON="1")
    assert out == "[15043, 3186]\n"


def test_tokenize_refuses_what_is_not_utf8(tiny_model):
    _, err = ggufleet("tokenize", tiny_model, input=b"ab\xff", status=1)
    assert "not UTF-8 at byte 2" in err


def test_inspect_sums_up_sizes_that_differ_by_layer(tmp_path):
    write_variant(tmp_path / "a.gguf", "gemma-4-moe")
    found = rows(ggufleet("inspect", tmp_path / "a.gguf")[0])
    assert re.fullmatch(r"\d+ in \d+ of the layers, \d+ in 1 of the layers", found["kv heads"])
    assert int(found["experts"]) > int(found["per token"]) > 0


def test_inspect_describes_a_family_that_reorders_its_weights(tmp_path):
    path = tmp_path / "a qwen.gguf"
    write_variant(path, "qwen3", type=GGMLQuantizationType.Q8_0)
    out, _ = ggufleet("inspect", path)
    expected = {"name": "a qwen", "family": "qwen3", "head size": "64", "can run": "yes"}
    assert expected.items() <= rows(out).items()
    assert rows(out)["types"].startswith("Q8_0")
    assert re.search(rf"blk\.\*\.attn_q_norm\.weight +64 +F32 +{rows(out)['layers']}\n", out)


def test_inspect_says_how_a_model_pools(tmp_path):
    found = rows(ggufleet("inspect", write_encoder(tmp_path / "a.gguf", pooling="rank"))[0])
    assert (found["family"], found["pooling"], found["can run"]) == ("bert", "rank", "yes")


def test_inspect_says_why_a_model_cannot_run_and_escapes_its_text(tmp_path):
    metadata = {"general.architecture": "mamba", "tokenizer.chat_template": "\x1b[2J{{ x }}"}
    out, err = ggufleet(
        "inspect", write_tiny_model(tmp_path / "m.gguf", metadata=metadata), status=1
    )
    assert (rows(out)["can run"], rows(out)["template"]) == ("no", r"\x1b[2J{{ x }}")
    assert "'mamba', is not supported" in err


def test_convert_a_folder(tmp_path):
    target = tmp_path / "out.gguf"
    ggufleet("convert", write_folder(tmp_path / "source"), target, "--quant", "q8_0")
    assert read_model(target).tensors["output.weight"].type == GGMLQuantizationType.Q8_0


def test_convert_a_repository(smollm2, tmp_path):
    target = tmp_path / "out.gguf"
    ggufleet("convert", DEFAULT_MODEL, target)
    assert read_model(target).fingerprint == read_model(smollm2).fingerprint
    assert list(tmp_path.iterdir()) == [target]
    target.unlink()
