"""One recurrent layer in each library, on batch-first input, as its users would write it."""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import torch

import nnlib as nn
from nnlib.check.pytorch import as_cuda_graph

KEY = jax.random.key(0)


def nnlib_layer(kind, x, backend="auto", **options):
    """The parameters, and the function from them and `x` to the outputs."""
    layer = {"lstm": nn.LSTM, "gru": nn.GRU}[kind].init(KEY, x.shape[-1], x.shape[-1], **options)
    return layer, lambda layer, x: layer(x, backend=backend)[0]


def flax_layer(kind, x):
    cell = {"lstm": linen.OptimizedLSTMCell, "gru": linen.GRUCell}[kind]
    initializer = linen.initializers.lecun_normal()  # The default's QR factorisation is slow.
    layer = linen.RNN(cell(x.shape[-1], dtype=x.dtype, recurrent_kernel_init=initializer))
    return jax.jit(layer.init)(KEY, x[:1, :1]), layer.apply


def equinox_layer(kind, x):
    width = x.shape[-1]
    cell = {"lstm": eqx.nn.LSTMCell, "gru": eqx.nn.GRUCell}[kind](width, width, key=KEY)

    def one_sequence(cell, xs):
        cell = jax.tree.map(lambda parameter: parameter.astype(xs.dtype), cell)

        def step(state, x):
            state = cell(x, state)
            return state, state[0] if kind == "lstm" else state

        zeros = jnp.zeros(width, xs.dtype)
        return jax.lax.scan(step, (zeros, zeros) if kind == "lstm" else zeros, xs)[1]

    return cell, jax.vmap(one_sequence, (None, 0))


def with_backward(apply):
    """Outputs, and the gradients of the parameters and of `x`, for a given cotangent."""

    def run(parameters, x, cotangent):
        outputs, pull = jax.vjp(apply, parameters, x)
        return outputs, pull(cotangent.astype(outputs.dtype))

    return run


def torch_layer(kind, x, backward, dtype=torch.float32):
    """A call of PyTorch's layer. On a GPU that is cuDNN, replayed as a CUDA graph."""
    device, width = "cuda" if jax.default_backend() == "gpu" else "cpu", x.shape[-1]
    module = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}[kind]
    layer = module(width, width, batch_first=True, device=device, dtype=dtype)
    x = torch.tensor(np.asarray(x, np.float32), device=device, dtype=dtype, requires_grad=backward)
    cotangent = torch.randn_like(x)

    def run():
        with torch.set_grad_enabled(backward):
            outputs, _ = layer(x)
            if backward:
                torch.autograd.grad(outputs, [x, *layer.parameters()], cotangent)

    return run if device == "cpu" else as_cuda_graph(torch, run)


def normal(*shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32), dtype)
