"""One step of an optimizer, as a user's own loop would take it."""

import nnlib as nn


def training_step(optimizer, loss, has_aux=False):
    def step(model, state, *batch):
        value, gradients = nn.value_and_grad(loss, has_aux=has_aux)(model, *batch)
        updates, state = optimizer.update(gradients, state, model)
        return nn.apply_updates(model, updates), state, value

    return step
