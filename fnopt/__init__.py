"""Functional optimizers for JAX whose steps cost only the table rows that a batch touched."""

from fnopt import display as display  # It gives fnopt's classes their renderers.
from fnopt import interop, ops, plot
from fnopt.interop import export as _export  # noqa: F401  # It lets jax.export serialize fnopt's pytrees.
from fnopt.interop.to_optax import to_optax
from fnopt.io import load, save
from fnopt.optim.combinators import (
    accumulate,
    by_path,
    chain,
    exact,
    freeze,
    from_optax,
    loss_scale,
    scale_lr,
    skip_nonfinite,
)
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.report import report
from fnopt.optim.state import State
from fnopt.optim.train import train_step
from fnopt.params.packed import Packed, pack
from fnopt.params.placement import shard
from fnopt.params.summary import global_norm, size, summary
from fnopt.params.tree import Params
from fnopt.params.vocabulary import Vocabulary
from fnopt.rules.adagrad import adagrad, ftrl, rowwise_adagrad
from fnopt.rules.adam import adam, adamw, amsgrad, lion
from fnopt.rules.average import average
from fnopt.rules.clipping import clip_by_global_norm, clip_by_value
from fnopt.rules.constraints import clip_params, max_norm, unit_norm, weight_decay
from fnopt.rules.muon import muon
from fnopt.rules.norms import norms
from fnopt.rules.rmsprop import adadelta, rmsprop
from fnopt.rules.rowwise_adam import rowwise_adam
from fnopt.rules.rule import rule
from fnopt.rules.schedules import cyclical
from fnopt.rules.sgd import exponentiated_gradient, sgd
from fnopt.rules.stages import gradient_stage, parameter_stage
from fnopt.sparse.arithmetic import add, map_gradients, pmean, psum, scale, to_dense
from fnopt.sparse.explain import explain
from fnopt.sparse.grad import grad, value_and_grad
from fnopt.sparse.lookups import bag, lookup
from fnopt.sparse.offload import offload, offloaded
from fnopt.sparse.rows import Rows
from fnopt.sparse.samplers import log_uniform_sampler, unigram_sampler
from fnopt.sparse.softmax import sampled_softmax
from fnopt.toolkits import presets
from fnopt.toolkits.collection import Collection
from fnopt.toolkits.initializers import glorot, uniform

__all__ = [
    "Collection",
    "Optimizer",
    "Packed",
    "Params",
    "Rows",
    "State",
    "Vocabulary",
    "accumulate",
    "adadelta",
    "adagrad",
    "adam",
    "adamw",
    "add",
    "amsgrad",
    "average",
    "bag",
    "by_path",
    "chain",
    "clip_by_global_norm",
    "clip_by_value",
    "clip_params",
    "cyclical",
    "exact",
    "explain",
    "exponentiated_gradient",
    "freeze",
    "from_optax",
    "ftrl",
    "global_norm",
    "glorot",
    "grad",
    "gradient_stage",
    "interop",
    "lion",
    "load",
    "log_uniform_sampler",
    "lookup",
    "loss_scale",
    "map_gradients",
    "max_norm",
    "muon",
    "norms",
    "offload",
    "offloaded",
    "ops",
    "pack",
    "parameter_stage",
    "plot",
    "pmean",
    "presets",
    "psum",
    "report",
    "rmsprop",
    "rowwise_adagrad",
    "rowwise_adam",
    "rule",
    "sampled_softmax",
    "save",
    "scale",
    "scale_lr",
    "sgd",
    "shard",
    "size",
    "skip_nonfinite",
    "summary",
    "to_dense",
    "to_optax",
    "train_step",
    "uniform",
    "unigram_sampler",
    "unit_norm",
    "value_and_grad",
    "weight_decay",
]
