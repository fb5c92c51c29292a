"""The conditional GRU's gradient, beam search and sampling, beside the usual ways to write them.

python benchmarks/decoding.py
"""

import jax
import jax.numpy as jnp
from timing import compiled, in_turns, print_header, print_machine, print_row

import nnlib as nn

KEY = jax.random.key(0)


def plain_gru(weights, x, h, bias_inside_reset):
    xr, xz, xn = jnp.split(x @ weights.input, 3, axis=-1)
    hr, hz, hn = jnp.split(h @ weights.recurrent, 3, axis=-1)
    br, bz, bn = jnp.split(weights.bias, 3)
    r, z = jax.nn.sigmoid(xr + hr + br), jax.nn.sigmoid(xz + hz + bz)
    return (1 - z) * jnp.tanh(xn + r * (hn + bn) if bias_inside_reset else xn + r * hn + bn) + z * h


def plain_scan(decoder, x, state, source):
    def step(h, x):
        h = plain_gru(decoder.first, x, h, bias_inside_reset=False)
        hidden = jnp.tanh((h @ decoder.attention.query_weight)[:, None] + source.keys)
        weights = jax.nn.softmax(hidden @ decoder.attention.score_weight, where=source.mask)
        context = jnp.einsum("bs,bsm->bm", weights, source.values)
        h = plain_gru(decoder.second, context, h, bias_inside_reset=True)
        return h, (h, context)

    return jax.lax.scan(step, state, x.swapaxes(0, 1))[1]


def scanned_steps(decoder, x, state, source):
    def step(h, x):
        outputs, h = decoder.step(x, h, source)
        return h, outputs[:2]

    return jax.lax.scan(step, state, x.swapaxes(0, 1))[1]


def whole_call(decoder, x, state, source):
    return decoder(x, state, source)[0][:2]


def training(batch, steps, hidden):
    decoder = nn.ConditionalGRU.init(KEY, hidden, hidden, 2 * hidden)
    x, memory = (jax.random.normal(KEY, (batch, steps, n * hidden)) for n in (1, 2))

    def gradient(run):
        def loss(decoder, x, memory, lengths):
            source = decoder.prepare(memory, lengths)
            return sum((y**2).sum() for y in run(decoder, x, decoder.initial_state(batch), source))

        return compiled(jax.grad(loss, (0, 1, 2)), decoder, x, memory, jnp.full(batch, steps))

    return {
        "nnlib": gradient(whole_call),
        "scan of step": gradient(scanned_steps),
        "plain scan": gradient(plain_scan),
    }


def translator(batch, steps, hidden, vocabulary):
    decoder = nn.ConditionalGRU.init(KEY, hidden, hidden, 2 * hidden)
    model = (
        nn.Embedding.init(KEY, vocabulary, hidden),
        decoder,
        nn.Linear.init(KEY, hidden, vocabulary),
    )
    source = decoder.prepare(jax.random.normal(KEY, (batch, steps, 2 * hidden)))
    return decoder.initial_state(batch), (model, source)


def translate_step(tokens, state, context):
    (embed, decoder, output), source = context
    outputs, state = decoder.step(embed(tokens), state, source)
    return output(outputs.hidden), state


def plain_beams(state, context, beams, steps):
    """Beams folded into the batch, and one top_k over all extensions. It knows no eos."""
    (model, source), batch = context, len(state)
    state, source = jax.tree.map(lambda leaf: jnp.repeat(leaf, beams, axis=0), (state, source))

    def extend(time, carry):
        texts, scores, state = carry
        logits, state = translate_step(texts[:, time], state, (model, source))
        sums = scores.reshape(-1, 1) + jax.nn.log_softmax(logits)
        scores, places = jax.lax.top_k(sums.reshape(batch, -1), beams)
        parents, tokens = jnp.divmod(places, logits.shape[1])
        rows = (parents + beams * jnp.arange(batch)[:, None]).ravel()
        return texts[rows].at[:, time + 1].set(tokens.ravel()), scores, state[rows]

    scores = jnp.full((batch, beams), -jnp.inf).at[:, 0].set(0)
    texts = jnp.zeros((batch * beams, steps + 1), jnp.int32)
    return jax.lax.fori_loop(0, steps, extend, (texts, scores, state))[:2]


def searching(batch, steps, hidden, vocabulary, beams):
    def ours(state, context):
        return nn.beam_search(
            translate_step, state, context=context, bos=0, eos=None, beams=beams, max_length=steps
        )

    args = translator(batch, steps, hidden, vocabulary)
    return {
        "nnlib": compiled(ours, *args),
        "plain loop": compiled(lambda *args: plain_beams(*args, beams, steps), *args),
    }


def sampling(batch, steps, hidden, vocabulary):
    def ours(state, context):
        return nn.sample(
            translate_step, state, key=KEY, context=context, bos=0, eos=None, max_length=steps
        )

    def plain(state, context):
        def draw(carry, key):
            logits, state = translate_step(*carry, context)
            tokens = jax.random.categorical(key, logits)
            return (tokens, state), tokens

        start = jnp.zeros(batch, jnp.int32), state
        return jax.lax.scan(draw, start, jax.random.split(KEY, steps))[1]

    args = translator(batch, steps, hidden, vocabulary)
    return {"nnlib": compiled(ours, *args), "plain scan": compiled(plain, *args)}


JOBS = [
    ("Decoder gradient (B, T = S, H)", training, [(4, 20, 256), (16, 20, 512), (64, 24, 256)]),
    ("Beam search (B, T, H, V, beams)", searching, [(1, 24, 256, 8000, 5), (32, 24, 256, 8000, 5)]),
    ("Sampling (B, T, H, V)", sampling, [(32, 24, 256, 8000)]),
]


def main():
    print_machine()
    print_header("Job", "Sizes", "Way", "ms", "Time / nnlib's", "Scratch MB", "Compile s")
    for title, job, cases in JOBS:
        for sizes in cases:
            ways = job(*sizes)
            seconds = in_turns({name: way.run for name, way in ways.items()})
            for name, way in ways.items():
                ratio = seconds[name] / seconds["nnlib"]
                figures = 1e3 * seconds[name], ratio, way.scratch_bytes / 1e6, way.compile_seconds
                print_row(title, sizes, name, *(f"{figure:.2f}" for figure in figures))


if __name__ == "__main__":
    main()
