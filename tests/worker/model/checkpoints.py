"""The variants as transformers' models, with the weights that `write_variant` converts."""

import copy

import numpy as np
import torch
import transformers

from tests.families import random_weights

_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [0],
}


def transformers_model(config):
    """Qwen3-VL's text side exists only within the whole model, whose vision side goes unused."""
    weights = {
        name: torch.tensor(values)
        for name, _, values in random_weights(config)
        if not name.startswith("mtp.")
    }
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    config = copy.deepcopy(config) | dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    rope = config["rope_parameters"]
    if "attn_factor" in rope:  # transformers ignores it, and takes the whole product instead
        rope["attention_factor"] = rope.pop("attn_factor") * (1 + 0.1 * np.log(rope["factor"]))
    if config["model_type"].startswith("qwen3_vl"):
        whole = transformers.AutoConfig.for_model(
            config["model_type"].removesuffix("_text"),
            text_config=config,
            vision_config=_VISION | {"out_hidden_size": config["hidden_size"]},
            tie_word_embeddings=config["tie_word_embeddings"],
        )
        model = transformers.AutoModelForImageTextToText.from_config(whole)
        weights = {
            name.replace("model.", "model.language_model."): w for name, w in weights.items()
        }
        weights |= {name: w for name, w in model.state_dict().items() if ".visual." in name}
    else:
        settings = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(settings)
    model.load_state_dict(weights)
    return model.eval()
