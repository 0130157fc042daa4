"""Files of large models with holes for their weights, which planning never reads."""

import os

import gguf

from benchmarks import synthetic


def write_hollow(path, shape, **changes):
    shape = synthetic.SHAPES[shape]._replace(**changes)
    writer = gguf.GGUFWriter(path, shape.family)
    synthetic.write_header(writer, shape, "Q4_K_M")
    writer.close()
    os.truncate(path, 32 << 30)
    return path
