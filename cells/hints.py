"""What to say about a call that does not fit, in the terms of the libraries that people know."""

import difflib
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence

# For each of our keywords, what PyTorch, Flax, Keras, Haiku, DyNet or transformers call it.
OTHER_NAMES = {
    "activation": ["nonlinearity", "activation_fn"],
    "axis": ["dim"],
    "beams": ["num_beams", "beam_width", "beam_size"],
    "bias": ["use_bias"],
    "bias_init": ["bias_initializer", "b_init"],
    "blank": ["blank_id", "mask_index"],
    "bos": ["bos_token_id"],
    "decay": ["alpha", "rho"],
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
    "p": ["rate", "drop_rate"],
    "padding_id": ["padding_idx"],
    "projection": ["proj_size"],
    "recurrent_init": ["recurrent_kernel_init", "recurrent_initializer"],
    "reverse": ["go_backwards"],
    "rows": ["num_embeddings", "vocab_size", "input_dim"],
    "size": ["embedding_dim", "features", "output_dim", "normalized_shape", "num_features"],
    "state": ["hx", "initial_carry", "initial_state", "carry"],
    "tags": ["num_tags"],
}
DROPOUT_IS_KEYED = "Dropout is on when you pass a key, and else off."
RETURNS_BOTH = "A call always returns (outputs, state)."
IS_A_SETTING = "That is a setting of the layer's init."
# Where renaming would not do: the keywords of ours that make the advice fit, and the advice.
ADVICE = {
    "batch_first": (["time_major"], "The batch comes first unless you pass time_major=True."),
    "betas": (["b1"], "Pass b1 and b2."),
    "deterministic": (["key"], DROPOUT_IS_KEYED),
    "epochs": (["steps"], "Pass steps, such as epochs * batches.steps_per_epoch."),
    "ignore_index": (["mask"], "Pass mask=labels != that index."),
    "key_padding_mask": (["mask"], "Pass mask, which is false at the padding."),
    "return_carry": (["state"], RETURNS_BOTH),
    "return_sequences": (["time_major"], RETURNS_BOTH),
    "return_state": (["state", "time_major"], RETURNS_BOTH),
    "reverse": (["backend"], IS_A_SETTING),
    "time_major": (["backend"], IS_A_SETTING),
    "training": (["key"], DROPOUT_IS_KEYED),
    "weight_decay": (["b1"], "Use adamw."),
}
# Names that people look for in nnlib, and what to use.
INSTEAD = {
    "BatchNorm": "nn.LayerNorm",
    "Bidirectional": "a layer's bidirectional=True",
    "CTCLoss": "optax.ctc_loss",
    "Dense": "nn.Linear",
    "Dropout": "the function nn.dropout(key, x, p)",
    "Embed": "nn.Embedding",
    **dict.fromkeys(["GRUCell", "LSTMCell", "OptimizedLSTMCell", "RNNCell"], "a layer's step"),
    **dict.fromkeys(["Module", "Sequential"], "a dict or a list of layers: any pytree is a model"),
    **dict.fromkeys(
        ["CrossEntropyLoss", "cross_entropy", "softmax_cross_entropy"],
        "nn.pickneglogsoftmax(logits, labels), or nn.linear_cross_entropy",
    ),
}


def about_call(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> str | None:
    """The end of a sentence that starts with the function's name, if the call is a known slip."""
    taken, parameters = _keywords(function), inspect.signature(function).parameters.values()
    if unknown := [name for name in kwargs if name not in taken]:
        advice = [text for name in unknown if (text := _advice(name, taken))]
        if len(advice) < len(unknown):
            advice.append(f"It takes {', '.join(taken)}.")
        return " ".join([f"has no argument {' or '.join(unknown)}.", *dict.fromkeys(advice)])

    positional = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    if isinstance(key := dict(zip(positional, args, strict=False), **kwargs).get("key"), int):
        place = " as its first argument" * (taken[0] == "key")
        return f"needs a key{place}, such as jax.random.key(0), but got {key}."
    by_name = [name for name in taken if name not in positional]
    is_open_ended = any(each.kind == each.VAR_POSITIONAL for each in parameters)
    if by_name and len(args) > len(positional) and not is_open_ended:
        by_position = ", ".join(name for name in taken if name in positional)
        return f"takes only {by_position} by position. Name the others: {', '.join(by_name)}."
    return None


def about_name(name: str) -> str:
    advice = f". Use {INSTEAD[name]}." if name in INSTEAD else ""
    return f"module 'nnlib' has no attribute {name!r}{advice}"


def _advice(name: str, taken: list[str]) -> str | None:
    if name in ADVICE:
        ours, text = ADVICE[name]
        return text if set(ours) & set(taken) else None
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
