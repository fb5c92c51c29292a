"""A state that a model stores is never lost, however the graph spreads it over the batch."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnlib as nn

onnx = pytest.importorskip("onnx")


def model_with(text):
    """A model in which `text` computes `h0`, the state of an RNN."""
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 18]>
        model (float[T, B, 1] x, float[1, B, 1] given, int64[B] ids, bool flag) => (float[] y)
        <float[1, 1, 1] w = {{1}}, float[1, 1, 1] zero = {{0}}, float[1, 2, 1] table = {{1, 2}},
         int64[1] first = {{0}}, int64[1] second = {{1}}> {{
            shape = Shape(given)
            learned = Expand(w, shape)
            zeros = ConstantOfShape(shape)
            {text}
            y = RNN<hidden_size = 1>(x, w, w, "", "", h0)
        }}""")


def is_refused(model):
    try:
        nn.from_onnx(model)
    except ValueError as error:
        assert "drop_stored_state" in str(error)
        return True
    return False


def branches(a, b):
    return f"""h0 = If(flag)<
        then_branch = a () => (float[] h) {{ h = Identity({a}) }},
        else_branch = b () => (float[] h) {{ h = Identity({b}) }}>"""


def loop(start, body):
    return f"""h0 = Loop(second, "", {start})<
        body = b (int64 i, bool go, float[] h) => (bool go, float[] next) {{ {body} }}>"""


@pytest.mark.parametrize(
    ("text", "refused"),
    [
        ("h0 = ConstantOfShape<value = float[1] {2}>(shape)", True),
        ("h0 = Sigmoid(zeros)", True),
        ("h0 = RandomNormalLike(given)", True),
        ("h0 = CastLike(learned, x)", True),
        ("none = Mul(given, zero) h0 = Add(none, w)", True),
        ("h0 = Gather<axis = 1>(learned, ids)", True),
        ("both = Concat<axis = 0>(learned, given) h0 = Slice(both, first, second)", True),
        (branches("zeros", "learned"), True),
        (branches("given", "learned"), True),
        (loop("zeros", "next = Add(h, w)"), True),
        (loop("given", 'all, next = RNN<hidden_size = 1>(x, w, w, "", "", learned)'), True),
        (loop("learned", 'all, next = RNN<hidden_size = 1>(x, w, w, "", "", h)'), True),
        (loop("zeros", 'all, next = RNN<hidden_size = 1>(x, w, w, "", "", h)'), False),
        (branches("zeros", "given"), False),
        ("h0 = Gather<axis = 1>(zeros, ids)", False),
        ("h0 = Gather<axis = 1>(table, ids)", False),
        ("h0 = Add(learned, given)", False),
    ],
)
def test_only_a_path_that_carries_an_inputs_values_counts(text, refused):
    assert is_refused(model_with(text)) == refused


# Each is zero at zero, and is not zero at any positive number.
STEPS = ["Identity({})", "Tanh({})", "Transpose<perm = [2, 1, 0]>({})", "Reshape({}, shape)"]
STEPS += ["Add({}, zeros)", "Mul({}, learned)", "Cast<to = 1>({})", "Expand({}, shape)"]


@settings(max_examples=40)
@given(st.sampled_from(["zeros", "learned", "given"]), st.lists(st.sampled_from(STEPS), max_size=6))
def test_no_chain_of_operators_hides_where_a_state_began(start, steps):
    names = [start, *(f"v{index}" for index in range(len(steps)))]
    lines = [f"{b} = {step.format(a)}" for a, b, step in zip(names, names[1:], steps, strict=False)]
    model = model_with("\n".join([*lines, f"h0 = Identity({names[-1]})"]))
    assert is_refused(model) == (start == "learned")


def test_a_model_with_no_recurrent_node_lists_what_its_subgraphs_have():
    model = model_with(loop("given", "next = Softsign(h)"))
    model.graph.node.pop()
    with pytest.raises(ValueError, match="'Loop'.*'Softsign'"):
        nn.from_onnx(model)


SPREADS = {
    "none": lambda h, x: None,
    "transposed": lambda h, x: h.repeat(x.shape[1], 1, 1).transpose(0, 1).contiguous(),
    "added to zeros": lambda h, x: x.new_zeros(1, x.shape[1], 4) + h,
}
FREE = {"input_names": ["x"], "dynamic_axes": {"x": {1: "batch"}}}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("spread", "packed", "options"),
    [
        ("none", False, {"opset_version": 9, "do_constant_folding": False, **FREE}),
        ("none", True, {"opset_version": 12, "do_constant_folding": False, **FREE}),
        ("transposed", False, {"keep_initializers_as_inputs": True, **FREE}),
        ("transposed", True, FREE),
        ("added to zeros", False, {"opset_version": 11}),
        pytest.param(
            "added to zeros", False, {"dynamo": True, "optimize": False}, marks=pytest.mark.slow
        ),
    ],
)
def test_what_pytorch_exports_is_reproduced_or_refused(spread, packed, options):
    torch = pytest.importorskip("torch")
    rnn = torch.nn.utils.rnn

    class Model(torch.nn.Module):
        def forward(self, x, lengths):
            h = SPREADS[spread](self.start, x)
            if not packed:
                return self.gru(x, h)[0]
            sequences = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
            return rnn.pad_packed_sequence(self.gru(sequences, h)[0])[0]

    torch.manual_seed(0)
    module, x, lengths = Model(), torch.randn(5, 2, 3), torch.tensor([3 if packed else 5, 5])
    module.gru, module.start = torch.nn.GRU(3, 4), torch.nn.Parameter(torch.randn(1, 1, 4))
    if options.get("dynamo"):
        pytest.importorskip("onnxscript")
        free = {1: torch.export.Dim.DYNAMIC}, None
        model = torch.onnx.export(module, (x, lengths), dynamic_shapes=free, **options).model_proto
    else:
        torch.onnx.export(module, (x, lengths), file := io.BytesIO(), dynamo=False, **options)
        model = file.getvalue()

    assert is_refused(model) == (spread != "none")
    (layer,) = nn.from_onnx(model, drop_stored_state=True).values()
    state = module.start.detach().numpy().repeat(2, 0) * (spread != "none")
    outputs, _ = layer(x.numpy(), state, lengths=lengths.numpy())
    np.testing.assert_allclose(outputs, module(x, lengths).detach(), atol=1e-5)
