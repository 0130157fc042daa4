"""Runs llama.cpp's converter on checkpoints that have no tokenizer.

Usage: convert_checkpoints.py LLAMA_CPP_FOLDER CHECKPOINT...

Each checkpoint's folder gets plain.gguf and fused.gguf. This is a program of its own because the
converter needs the `gguf` package of its own source tree.
"""

import sys
from pathlib import Path


def main(source, *checkpoints):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    for folder in map(Path, checkpoints):
        settings = ModelBase.load_hparams(folder, False)
        converter = get_model_class(get_model_architecture(settings, ModelType.TEXT))
        converter.set_vocab = lambda self: None
        has_gate_up = gguf.MODEL_TENSOR.FFN_GATE_UP_EXP in gguf.MODEL_TENSORS[converter.model_arch]
        for name, fuse in {"plain.gguf": False, "fused.gguf": True}.items():
            options = {"fuse_qkv": fuse, "fuse_gate_up_exps": fuse and has_gate_up}
            converter(folder, gguf.LlamaFileType.ALL_F32, folder / name, **options).write()


if __name__ == "__main__":
    main(*sys.argv[1:])
