"""Converting BERT and XLM-R, with the pooling that their folders describe."""

import json

import numpy as np
import pytest
from gguf import PoolingType
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from ggufleet.convert import convert
from ggufleet.errors import ModelError
from ggufleet.modelfile import read_model
from ggufleet.modelfile.pooling import pooling_type
from tests.encoders import SPECIALS, WORD_PIECES, TinyEncoder
from tests.ggufleet.convert.folders import edit_json
from tests.kernels import pooling

POOLING = "1_Pooling/config.json"


def write_modules(folder, *kinds):
    modules = [{"type": f"sentence_transformers.models.{kind}"} for kind in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))


def write_folder(folder, tiny):
    """As the hub has them: with a head, a model's own tensors have a prefix."""
    (folder / "1_Pooling").mkdir(parents=True)
    edit_json(folder / "config.json", **tiny.config)
    tensors = tiny.weights | {"embeddings.position_ids": np.arange(tiny.context)[None]}
    if tiny.pooling == "rank":
        edit_json(
            folder / "config.json",
            architectures=["BertForSequenceClassification"],
            id2label={"0": "LABEL_0"},
        )
        renamed = {"classifier": "classifier", "pooler.dense": "bert.pooler.dense", "": "bert."}
        if tiny.family == "xlm-roberta":
            renamed = {"classifier": "classifier.out_proj", "pooler": "classifier", "": "roberta."}
        tensors = {
            next(new + name[len(old) :] for old, new in renamed.items() if name.startswith(old)): t
            for name, t in tensors.items()
        }
    else:
        write_modules(folder, "Transformer", "Pooling", "Normalize")
        edit_json(folder / POOLING, pooling_mode_mean_tokens=True, pooling_mode_cls_token=False)
        tensors = {name.replace("Norm.bias", "Norm.beta"): t for name, t in tensors.items()}
        tensors["pooler.dense.bias"] = np.ones(tiny.width, np.float32)
    save_file(tensors, folder / "model.safetensors")

    pieces = [p if p in SPECIALS else p[1:] if p[0] == "▁" else f"##{p}" for p in WORD_PIECES]
    tokenizer = Tokenizer(models.WordPiece({p: i for i, p in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "source", TinyEncoder())


@pytest.mark.parametrize("how", ["mean", "rank"])
@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_a_converted_model_computes_what_llama_cpps_layout_does(tmp_path, family, how):
    tiny = TinyEncoder(family, how)
    convert(write_folder(tmp_path / "source", tiny), tmp_path / "converted.gguf", "F32")
    converted = pooling.load(tmp_path / "converted.gguf")
    direct = pooling.load(tiny.write(tmp_path / "direct.gguf", pooling.Type.F32))
    inputs = pooling.random_inputs(direct, [20, 3])
    assert converted.context == 512
    np.testing.assert_array_equal(*(pooling.reference(m, inputs) for m in (converted, direct)))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}, PoolingType.CLS),
        ({"pooling_mode_mean_tokens": None, "pooling_mode": "lasttoken"}, PoolingType.LAST),
        ({"pooling_mode_mean_tokens": None, "pooling_mode": ["mean"]}, PoolingType.MEAN),
    ],
)
def test_pooling_is_read_in_each_spelling(folder, tmp_path, settings, expected):
    edit_json(folder / POOLING, **settings)
    convert(folder, tmp_path / "model.gguf", "Q8_0")
    assert pooling_type(read_model(tmp_path / "model.gguf")) == expected


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("config.json", {"hidden_act": "relu"}, "'hidden_act' is 'relu'"),
        ("config.json", {"position_embedding_type": "alibi"}, "'position_embedding_type'"),
        ("config.json", {"num_hidden_layers": 1}, "'encoder.layer.1.* has no place"),
        ("config.json", {"intermediate_size": 64}, r"is \(96, 64\), and config.json calls"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "one label"),
        (POOLING, {"pooling_mode_max_tokens": True}, "pools by .*'max_tokens'"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "tokenizer keeps case"),
    ],
)
def test_what_gguf_would_compute_differently_is_refused(folder, tmp_path, name, changes, message):
    edit_json(folder / name, **changes)
    with pytest.raises(ModelError, match=message):
        convert(folder, tmp_path / "model.gguf")


def test_a_folder_must_say_all_of_its_pooling(folder, tmp_path):
    write_modules(folder, "Transformer", "Pooling", "Dense")
    with pytest.raises(ModelError, match="'Dense'"):
        convert(folder, tmp_path / "model.gguf")
    (folder / "modules.json").unlink()
    with pytest.raises(ModelError, match=r"no modules\.json"):
        convert(folder, tmp_path / "model.gguf")
