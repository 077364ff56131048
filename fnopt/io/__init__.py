"""Checkpoints, and the files of DyNet, Marian, CSLM, word2vec and GloVe.

Start with `saving` and `loading`. They convert between a pytree and `contents.Contents`, which every format reads into
and writes from. `checkpoint` is fnopt's format, safetensors, and `formats` has those of other tools. `matching` checks
a file against `like`, and `placing` puts its arrays on devices.
"""

from fnopt.io.contents import FormatError
from fnopt.io.formats.dynet_run import load_dynet_run, save_dynet_run
from fnopt.io.loading import Description, describe, load, load_pretrained, load_vectors
from fnopt.io.saving import save

__all__ = [
    "Description",
    "FormatError",
    "describe",
    "load",
    "load_dynet_run",
    "load_pretrained",
    "load_vectors",
    "save",
    "save_dynet_run",
]
