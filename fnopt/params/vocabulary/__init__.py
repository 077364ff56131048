"""A map from raw keys to the rows of a table, on the host.

`keys` reads what users pass, `index` finds a key's row, and `tournament` finds the rows to evict. `cache` joins those
two, `pending` counts the keys that wait for admission, and `vocabulary` is the public class. Each works on a whole
batch with NumPy, and no result depends on a hash.
"""

from fnopt.params.vocabulary.vocabulary import Vocabulary

__all__ = ["Vocabulary"]
