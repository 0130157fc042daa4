"""The kinds of block that layers are made of. Each file has a spec, its loader and its forward."""
