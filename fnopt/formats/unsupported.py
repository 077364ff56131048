"""Files that people bring and fnopt does not read, so that the error can say what they are."""

import re

from fnopt.formats.contents import FormatError

_FASTTEXT = (
    "a fastText model. Load the .vec file that fastText writes beside it, or export its vectors with gensim's "
    "load_facebook_vectors and save_word2vec_format"
)
_KINDS = {
    rb"\xba\x16\x4f\x2f": _FASTTEXT,
    # Early models have no magic. They start with twelve small settings, of which two name the loss and the model.
    rb"(?:[^\0].\0\0)(?:...\0){5}[\1-\4]\0\0\0[\1-\3]\0\0\0....(?:.\0\0\0){2}": _FASTTEXT,
    rb"(?:22 |\x16\0{3,7}|<\?xml.{,200}signature=.)serialization::archive": (
        "a Boost archive, as DyNet wrote before version 2. Load it with that DyNet, and save its arrays with NumPy"
    ),
    rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff": "text in UTF-16 or UTF-32. Save it as UTF-8",
    rb"\x93NUMPY": "a single NumPy array, which has no name. Read it with numpy.load",
    rb"\x80[\2-\5]": "a pickle, as gensim's `save` and old PyTorch write, and nothing is ever unpickled",
    rb"\x89HDF\r\n": "an HDF5 file. Read it with h5py",
    rb"GGUF.\0\0\0": "a GGUF model. Read it with the gguf package",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`",
    rb".{257}ustar(?:  )?\0": "a tar archive. Unpack it first",
    rb"7z\xbc\xaf\x27\x1c": "a 7-Zip archive. Unpack it first",
    rb"Rar!\x1a\x07": "a RAR archive. Unpack it first",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it first",
}


def refuse(head: bytes) -> None:
    """Raise if these are the first bytes of such a file."""
    for magic, kind in _KINDS.items():
        if re.match(magic, head, re.DOTALL):
            raise FormatError(f"it is {kind}")
