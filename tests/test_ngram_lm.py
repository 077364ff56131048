"""The n-gram example, on made-up text in which two words decide the next."""

import numpy as np

from examples import ngram_lm


def test_both_models_learn_it(tmp_path, capsys):
    random = np.random.default_rng(0)
    firsts, thirds = random.integers(4, size=(8000, 2)), random.integers(4, size=(4, 4))
    (tmp_path / "text").write_text(" ".join(f"a{a} b{b} c{thirds[a, b]}" for a, b in firsts))
    ngram_lm.main([str(tmp_path / "text"), "--rows=9000", "--words=16", "--passes=3", "--seeds=1"])
    losses, entropy = np.float32(capsys.readouterr().out.splitlines()[-1].split()[1:3]), 2 / 3 * np.log(4)
    assert (entropy - 0.02 < losses).all() and (losses < entropy + 0.15).all()  # Less would have seen the next word.
