"""The update rules, and the stages before and after them. Each is written for one array, and serves tables too.

Start with `adagrad`: a formula, and a public function that checks its hyperparameters. The decorators that turn
a formula into an optimizer are in `rule` and `stages`, and what they share is in `formula`. `clipping` has the
gradient stages, `constraints` and `average` the parameter stages, and `idle` the closed forms for `exact`.
"""
