"""The expression operators, with a file for each family."""

# ruff: noqa: F405

from nnlib.ops.activations import *
from nnlib.ops.combining import *
from nnlib.ops.convolution import *
from nnlib.ops.elementwise import *
from nnlib.ops.inputs import *
from nnlib.ops.linalg import *
from nnlib.ops.losses import *
from nnlib.ops.normalization import *
from nnlib.ops.random import *
from nnlib.ops.reductions import *
from nnlib.ops.selection import *

__all__ = [
    # inputs
    "input", "sparse_input", "zeroes", "parameter", "const_parameter", "nobackprop", "lookup",
    "const_lookup", "flip_gradient", "scale_gradient", "argmax", "assign",
    # random
    "random_normal", "random_bernoulli", "random_uniform", "random_gumbel", "noise", "dropout",
    "dropout_dim", "dropout_batch", "block_dropout",
    # elementwise
    "negate", "add", "subtract", "cmult", "cdiv", "scale", "pow", "min", "max", "square", "cube",
    "sqrt", "exp", "log", "tanh", "erf", "abs", "lgamma",
    # activations
    "logistic", "rectify", "elu", "selu", "silu", "softsign",
    # combining
    "esum", "average", "emax", "logsumexp",
    # linalg
    "matmul", "affine_transform", "colwise_add", "dot_product", "trace_of_product", "inverse",
    "logdet", "contract3d_1d", "contract3d_1d_1d", "circ_conv", "circ_corr",
    # normalization
    "softmax", "log_softmax", "sparsemax", "constrained_softmax", "layer_norm", "weight_norm",
    # losses
    "squared_norm", "l2_norm", "squared_distance", "l1_distance", "huber_distance",
    "binary_log_loss", "pickneglogsoftmax", "hinge", "hinge_dim", "sparsemax_loss",
    "pairwise_rank_loss", "poisson_loss",
    # reductions
    "sum_elems", "sum_dim", "sum_batches", "mean_elems", "mean_dim", "mean_batches", "moment_elems",
    "moment_dim", "moment_batches", "std_elems", "std_dim", "std_batches", "sum_rows", "sum_cols",
    "average_cols", "max_dim", "min_dim", "logsumexp_dim", "cumsum",
    # selection
    "pick", "pick_range", "pick_batch_elem", "pick_batch_elems", "select_rows", "select_cols",
    "reshape", "transpose", "concatenate", "concatenate_cols", "concatenate_to_batch",
    # convolution
    "conv2d", "maxpooling2d", "filter1d_narrow", "kmax_pooling", "fold_rows", "kmh_ngram",
]  # fmt: skip
