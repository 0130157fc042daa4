"""Reads how an encoder pools: from its classifier, or from its sentence-transformers files."""

from gguf import PoolingType

from ggufleet.convert.settings import Settings, read_json, read_settings, unsupported

POOLING_FILES = "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"

_MODES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}
_FLAG = "pooling_mode_"


def read_pooling(config: Settings) -> PoolingType:
    """Raises ModelError unless the files beside `config` say just what GGUF can."""
    if "ForSequenceClassification" in str(config.get("architectures")):
        if len(config.section("id2label").values) != 1:
            raise config.refusal("id2label", "a reranker's one label")
        return PoolingType.RANK
    modules_path, pooling_path, text_path = map(config.path.parent.joinpath, POOLING_FILES)
    if not modules_path.exists():
        cause = "it is no reranker, and has no modules.json to say how its vectors are pooled"
        raise unsupported(config.path.parent, cause)
    modules = read_json(modules_path)
    if type(modules) is not list or not all(type(module) is dict for module in modules):
        raise unsupported(modules_path, "it must be a list of modules")
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        cause = f"its modules are {kinds!r:.200}; only Transformer, Pooling and Normalize convert"
        raise unsupported(modules_path, cause)
    _check_case(read_settings(text_path, optional=True))

    pooling = read_settings(pooling_path)
    flags = [key for key in pooling.values if key.startswith(_FLAG) and pooling.flag(key)]
    named = pooling.get("pooling_mode", [key.removeprefix(_FLAG) for key in flags])
    modes = [str(mode) for mode in (named if type(named) is list else [named])]
    if len(modes) != 1 or modes[0] not in _MODES:
        cause = f"it pools by {modes!r:.200}, and must by one of mean, cls and lasttoken"
        raise unsupported(pooling_path, cause)
    return _MODES[modes[0]]


def _check_case(text: Settings) -> None:
    """sentence-transformers can put text in lower case before its tokenizer sees it."""
    if text.flag("do_lower_case"):
        normalizer = read_settings(text.path.with_name("tokenizer.json")).section("normalizer")
        if not normalizer.flag("lowercase"):
            raise text.refusal("do_lower_case", "false, since the tokenizer keeps case")
