"""What to say about a keyword that a function does not take."""

import difflib
import inspect
import typing
from collections.abc import Callable, Iterable

# For each of our keywords, what PyTorch, Flax, Keras, Haiku, DyNet or transformers call it.
OTHER_NAMES = {
    "activation": ["nonlinearity", "activation_fn"],
    "axis": ["dim"],
    "beams": ["num_beams", "beam_width", "beam_size"],
    "bias": ["use_bias"],
    "bias_init": ["bias_initializer", "b_init"],
    "blank": ["blank_id", "mask_index"],
    "bos": ["bos_token_id"],
    "dropout": ["dropout_rate"],
    "dtype": ["param_dtype"],
    "eos": ["eos_token_id"],
    "eps": ["epsilon"],
    "forget_bias": ["unit_forget_bias"],
    "gate_activation": ["gate_fn", "recurrent_activation"],
    "heads": ["num_heads", "nhead"],
    "hidden_size": ["features", "hidden_features", "hidden_dim", "units"],
    "init": ["kernel_init", "kernel_initializer", "embedding_init", "w_init"],
    "input_size": ["in_features", "input_dim"],
    "key": ["rng", "rngs", "seed", "generator"],
    "labels": ["tags", "target", "targets"],
    "layers": ["num_layers", "n_layers", "depth"],
    "learning_rate": ["lr"],
    "lengths": ["seq_lengths", "sequence_length", "sequence_lengths", "input_lengths"],
    "max_length": ["max_new_tokens"],
    "min_length": ["min_new_tokens"],
    "no_repeat_ngram": ["no_repeat_ngram_size"],
    "output_size": ["out_features", "features", "units"],
    "padding_id": ["padding_idx"],
    "projection": ["proj_size"],
    "recurrent_init": ["recurrent_kernel_init", "recurrent_initializer"],
    "reverse": ["go_backwards"],
    "rows": ["num_embeddings", "vocab_size", "input_dim"],
    "size": ["embedding_dim", "features", "output_dim", "normalized_shape", "num_features"],
    "state": ["hx", "initial_carry", "initial_state", "carry"],
    "tags": ["num_tags"],
}
# Where renaming would not do, or would say the opposite: a keyword of ours, and the advice.
ADVICE = {
    "batch_first": ("time_major", "The batch comes first unless you pass time_major=True."),
    "betas": ("b1", "Pass b1 and b2."),
    "deterministic": ("key", "Dropout is on when you pass a key, and else off."),
    "training": ("key", "Dropout is on when you pass a key, and else off."),
    "ignore_index": ("mask", "Pass mask=labels != that index."),
    "key_padding_mask": ("mask", "Pass mask, which is true at the live positions."),
    "return_carry": ("state", "A call always returns (outputs, state)."),
    "return_state": ("state", "A call always returns (outputs, state)."),
    "return_sequences": ("time_major", "A call always returns (outputs, state)."),
}


def about_unknown(function: Callable[..., object], given: Iterable[str]) -> str | None:
    """The end of a sentence that starts with the function's name, if it lacks a `given` keyword."""
    taken = _keywords(function)
    unknown = [name for name in given if name not in taken]
    if not unknown:
        return None
    advice = [text for name in unknown if (text := _advice(name, taken))]
    if len(advice) < len(unknown):
        advice.append(f"It takes {', '.join(taken)}.")
    return " ".join([f"has no argument {' or '.join(unknown)}.", *dict.fromkeys(advice)])


def _advice(name: str, taken: list[str]) -> str | None:
    if name in ADVICE:
        ours, text = ADVICE[name]
        return text if ours in taken else None
    found = [ours for ours in taken if name in OTHER_NAMES.get(ours, ())]
    found += difflib.get_close_matches(name, taken, cutoff=0.75)
    return f"For {name}, say {found[0]}." if found else None


def _keywords(function: Callable[..., object]) -> list[str]:
    """`**options` must be annotated as `Unpack` of a `TypedDict`."""
    names = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.VAR_KEYWORD:
            names += typing.get_args(parameter.annotation)[0].__annotations__
        elif parameter.kind != parameter.VAR_POSITIONAL and parameter.name not in ("self", "cls"):
            names.append(parameter.name)
    return names
