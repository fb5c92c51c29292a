"""Recurrent PPO (Schulman et al., 2017) in a T-maze (Bakker, 2001), for several seeds at once.

A sign at the start of a corridor says which way to turn at its end. The right turn earns 1 and the
wrong one 0, so an agent with no memory has a mean return of 0.5.

Acting calls the layer's `step` in a scan. Learning runs the layer over whole rollouts, with `reset`
where an episode began. The whole run is one compiled program, under `vmap` over seeds.
"""

import argparse
import time
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import nnlib as nn

SHORTEST, LONGEST = 4, 10  # The lengths of corridors.
FORWARD, LEFT, RIGHT = ACTIONS = range(3)
OBSERVATION_SIZE, HIDDEN_SIZE = 4, 64
MAZES, ROLLOUT, EPOCHS, MINIBATCHES = 32, 64, 2, 2
RATE, DISCOUNT, GAE_LAMBDA, CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT = 3e-3, 0.98, 0.9, 0.2, 0.5, 0.01


class Maze(NamedTuple):
    distance: jax.Array  # To the junction.
    goal: jax.Array
    is_new: jax.Array


def new_maze(key):
    distance, goal = jax.random.randint(
        key, (2,), jnp.array([SHORTEST, LEFT]), jnp.array([LONGEST, RIGHT]) + 1
    )
    return Maze(distance, goal, jnp.array(True))


def observe(maze):
    sign = [maze.is_new & (maze.goal == side) for side in (LEFT, RIGHT)]
    return jnp.stack([*sign, maze.distance > 0, maze.distance == 0], axis=-1).astype(jnp.float32)


def move(key, maze, action):
    """The next maze and the reward. A wall blocks a move, and a turn ends the episode."""
    turned = (maze.distance == 0) & (action != FORWARD)
    distance = jnp.maximum(maze.distance - (action == FORWARD), 0)
    same = Maze(distance, maze.goal, jnp.array(False))
    reward = (turned & (action == maze.goal)).astype(jnp.float32)
    return jax.tree.map(partial(jnp.where, turned), new_maze(key), same), reward


def nnlib_memory(key):
    return nn.LSTM.init(key, HIDDEN_SIZE, HIDDEN_SIZE, layer_norm=True, forget_bias=1.0)


class FlaxMemory(NamedTuple):
    """Flax's fastest LSTM cell, with the calls of nnlib's layer. It has no layer norm."""

    parameters: Any

    @staticmethod
    def cell():
        from flax import linen

        # The default needs QR factorisations, and several under `vmap` can hang on few cores.
        initializer = linen.initializers.lecun_normal()
        return linen.OptimizedLSTMCell(HIDDEN_SIZE, recurrent_kernel_init=initializer)

    @classmethod
    def init(cls, key):
        zeros = jnp.zeros(HIDDEN_SIZE)
        return cls(cls.cell().init(key, (zeros, zeros), zeros))

    def initial_state(self, batch_size):
        return (jnp.zeros((batch_size, HIDDEN_SIZE)),) * 2

    def step(self, x, state, *, reset):
        state = tuple(jnp.where(reset[:, None], 0, part) for part in state)
        return self.cell().apply(self.parameters, state, x)[::-1]

    def __call__(self, x, state, *, reset):
        def step(state, inputs):
            return self.step(inputs[0], state, reset=inputs[1])[::-1]

        state, outputs = jax.lax.scan(step, state, (x.swapaxes(0, 1), reset.T))
        return outputs.swapaxes(0, 1), state


MEMORIES = {"nnlib": nnlib_memory, "flax": FlaxMemory.init}


class Agent(NamedTuple):
    encoder: nn.Linear
    memory: nn.LSTM | FlaxMemory
    head: nn.Linear  # A score for each action, and the value.


def init(key, new_memory):
    keys, small = jax.random.split(key, 3), jax.nn.initializers.normal(0.01)
    return Agent(
        nn.Linear.init(keys[0], OBSERVATION_SIZE, HIDDEN_SIZE),
        new_memory(keys[1]),
        nn.Linear.init(keys[2], HIDDEN_SIZE, len(ACTIONS) + 1, init=small, bias_init=small),
    )


def evaluate(agent, recur, maze, state):
    """Log-probabilities, values and the new state. `recur` is the memory, or its `step`."""
    h, state = recur(jnp.tanh(agent.encoder(observe(maze))), state, reset=maze.is_new)
    outputs = agent.head(h)
    return jax.nn.log_softmax(outputs[..., :-1]), outputs[..., -1], state


class Rollout(NamedTuple):
    maze: Maze
    action: jax.Array
    log_probability: jax.Array
    value: jax.Array
    reward: jax.Array
    done: jax.Array


def act(agent, carry, key):
    (maze, state), keys = carry, jax.random.split(key, MAZES + 1)
    log_policy, value, state = evaluate(agent, agent.memory.step, maze, state)
    action = jax.random.categorical(keys[0], log_policy)
    after, reward = jax.vmap(move)(keys[1:], maze, action)
    log_probability = log_probability_of(log_policy, action)
    return (after, state), Rollout(maze, action, log_probability, value, reward, after.is_new)


def log_probability_of(log_policy, action):
    return jnp.take_along_axis(log_policy, action[..., None], axis=-1)[..., 0]


def advantages(rollout, last_value):
    """Generalised advantage estimation (Schulman et al., 2016)."""

    def back(now, later):
        (advantage, value), discount = later, DISCOUNT * ~now.done
        advantage = now.reward + discount * (value + GAE_LAMBDA * advantage) - now.value
        return advantage, (advantage, now.value)

    return nn.scan(back, (jnp.zeros_like(last_value), last_value), rollout, reverse=True)[0]


def loss(agent, state, rollout, advantage):
    log_policy, value, _ = evaluate(agent, agent.memory, rollout.maze, state)
    ratio = jnp.exp(log_probability_of(log_policy, rollout.action) - rollout.log_probability)
    scaled = jax.nn.standardize(advantage, axis=(0, 1))
    surrogate = jnp.minimum(ratio * scaled, ratio.clip(1 - CLIP, 1 + CLIP) * scaled)
    error = value - (rollout.value + advantage)
    entropy = -jnp.sum(jnp.exp(log_policy) * log_policy, axis=-1)
    return jnp.mean(VALUE_WEIGHT * error**2 - surrogate - ENTROPY_WEIGHT * entropy)


def train(key, new_memory, updates):
    """The mean return of the episodes that ended in each update's rollout."""
    rate = optax.linear_schedule(RATE, 0.0, updates * EPOCHS * MINIBATCHES)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate))

    def learn(experience, learner, rows):
        agent, optimizer_state = learner
        gradients = jax.grad(loss)(agent, *jax.tree.map(lambda a: a[rows], experience))
        changes, optimizer_state = optimizer.update(gradients, optimizer_state)
        return (optax.apply_updates(agent, changes), optimizer_state), None

    def update(carry, key):
        (learner, maze, first_state), (acting, shuffling) = carry, jax.random.split(key)
        agent, keys = learner[0], jax.random.split(acting, ROLLOUT)
        (maze, state), rollout = jax.lax.scan(partial(act, agent), (maze, first_state), keys)
        rollout = jax.tree.map(lambda a: a.swapaxes(0, 1), rollout)
        _, last_value, _ = evaluate(agent, agent.memory.step, maze, state)
        experience = first_state, rollout, advantages(rollout, last_value)

        rows = jnp.tile(jnp.arange(MAZES), (EPOCHS, 1))
        rows = jax.random.permutation(shuffling, rows, axis=1, independent=True)
        minibatches = rows.reshape(EPOCHS * MINIBATCHES, -1)
        learner, _ = jax.lax.scan(partial(learn, experience), learner, minibatches)
        return (learner, maze, state), rollout.reward.sum() / jnp.maximum(rollout.done.sum(), 1)

    keys = jax.random.split(key, 3)
    agent, mazes = init(keys[0], new_memory), jax.vmap(new_maze)(jax.random.split(keys[1], MAZES))
    start = (agent, optimizer.init(agent)), mazes, agent.memory.initial_state(MAZES)
    return jax.lax.scan(update, start, jax.random.split(keys[2], updates))[1]


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a positive integer, but got {text}")
    return int(text)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cell", choices=MEMORIES, default="nnlib", help="whose LSTM to use")
    parser.add_argument("--seeds", type=positive, default=4, help="how many agents to train")
    parser.add_argument("--updates", type=positive, default=100, help="how many rollouts each")
    args = parser.parse_args()

    keys = jax.random.split(jax.random.key(0), args.seeds)
    run = jax.vmap(partial(train, new_memory=MEMORIES[args.cell], updates=args.updates))
    started = time.perf_counter()
    program = jax.jit(run).lower(keys).compile()
    compiled = time.perf_counter()
    returns = jax.device_get(program(keys))
    finished = time.perf_counter()

    window = max(args.updates // 10, 1)
    for end in reversed(range(args.updates, window - 1, -window)):
        each = " ".join(f"{mean:.2f}" for mean in returns[:, end - window : end].mean(axis=1))
        print(f"After {end * MAZES * ROLLOUT:>9,} steps, each seed's return: {each}")
    print(f"Mean return: {returns[:, -window:].mean():.3f}")
    print(f"Compiling took {compiled - started:.1f} s, and training {finished - compiled:.1f} s.")


if __name__ == "__main__":
    main()
