"""The public operations' values and dtypes against NumPy's. tests/ops has their gradients."""

import math

import numpy as np
import pytest

from tests.support.eager import DTYPES, Eager, Refused

RANDOM = np.random.RandomState(3)
X, Y = RANDOM.randn(2, 3, 5, 7).astype(np.float32)
COLUMN, ROW = RANDOM.randn(5, 1).astype(np.float32), RANDOM.randn(7).astype(np.float32)
POSITIVE, SHARES = np.abs(X) + np.float32(0.1), RANDOM.rand(3, 5, 7).astype(np.float32)
WHOLE = RANDOM.randint(-9, 9, (3, 5, 7)).astype(np.int32)
IDS = RANDOM.randint(7, size=(3, 5)).astype(np.int32)


def log_softmax(x, axis):
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def picked(x):
    return np.take_along_axis(x, IDS[..., None], 2)[..., 0]


CASES = [
    ("add", [X, COLUMN], X + COLUMN),
    ("add", [X.astype(np.float16), ROW], X.astype(np.float16) + ROW),
    ("add", [WHOLE.astype(np.int64) << 40, WHOLE], (WHOLE.astype(np.int64) << 40) + WHOLE),
    ("subtract", [COLUMN, ROW], COLUMN - ROW),
    ("multiply", [X.astype(np.float16)] * 2, X.astype(np.float16) ** 2),
    ("divide", [X, POSITIVE], X / POSITIVE),
    ("divide", [WHOLE, np.array(4, np.int32)], (WHOLE / 4).astype(np.float32)),
    ("maximum", [X, ROW], np.maximum(X, ROW)),
    ("minimum", [X, ROW], np.minimum(X, ROW)),
    ("plus", [X, 2.5], X + 2.5),
    ("times", [X, -3.0], X * -3),
    ("power", [X, 3.0], X**3),
    ("power", [POSITIVE, -0.7], POSITIVE**-0.7),
    *(
        (name, [X], getattr(np, name)(X))
        for name in ["abs", "exp", "tanh", "sin", "cos", "floor", "sign"]
    ),
    ("log_e", [POSITIVE], np.log(POSITIVE)),
    ("sqrt", [POSITIVE], np.sqrt(POSITIVE)),
    ("rsqrt", [POSITIVE], 1 / np.sqrt(POSITIVE)),
    ("sigmoid", [X], 1 / (1 + np.exp(-X))),
    ("erf", [X], np.vectorize(math.erf)(X).astype(np.float32)),
    ("less", [X, ROW], X < ROW),
    ("less_equal", [WHOLE, WHOLE[0]], WHOLE[0] >= WHOLE),
    ("equal", [WHOLE, WHOLE[0]], WHOLE[0] == WHOLE),
    ("select", [ROW > 0, X, COLUMN], np.where(ROW > 0, X, COLUMN)),
    ("cast", [X, DTYPES.index(np.float16)], X.astype(np.float16)),
    ("cast", [X * 5, DTYPES.index(np.int32)], (X * 5).astype(np.int32)),
    ("cast", [WHOLE, DTYPES.index(np.bool_)], WHOLE != 0),
    ("sum", [X, 1, True], X.sum(1, keepdims=True)),
    ("sum", [WHOLE, 0, False], WHOLE.sum(0, np.int64)),
    ("sum_all", [X], X.sum()),
    ("mean", [X, -1, False], X.mean(-1)),
    ("max", [X, 0, False], X.max(0)),
    ("argmax", [WHOLE, 1], WHOLE.argmax(1).astype(np.int32)),
    ("broadcast", [COLUMN, (3, 5, 7)], np.broadcast_to(COLUMN, (3, 5, 7))),
    ("transpose", [X, 0, 2], X.swapaxes(0, 2)),
    ("reshape", [X, (7, 15)], X.reshape(7, 15)),
    ("slice", [X, 1, 1, 4], X[:, 1:4]),
    ("concatenate", [X, Y[:, :2], 1], np.concatenate([X, Y[:, :2]], 1)),
    ("take", [X, 2, IDS[0]], X[:, :, IDS[0]]),
    ("pick", [X, 2, IDS], picked(X)),
    ("matmul", [X, Y.swapaxes(1, 2), 0], X @ Y.swapaxes(1, 2)),
    ("matmul", [X, Y, 1], X.swapaxes(1, 2) @ Y),
    ("matmul", [X, Y, 2], X @ Y.swapaxes(1, 2)),
    ("softmax", [X, 1], np.exp(log_softmax(X, 1))),
    ("log_softmax", [X, -1], log_softmax(X, -1)),
    ("squared_error", [X, Y], ((X - Y) ** 2).mean()),
    ("absolute_error", [X, Y], np.abs(X - Y).mean()),
    ("binary_cross_entropy", [X, SHARES], (np.logaddexp(0, X) - X * SHARES).mean()),
    ("mean_cross_entropy", [X, IDS], -picked(log_softmax(X, -1)).mean()),
]


@pytest.fixture(scope="module")
def opened(device):
    g = Eager(device)
    yield g
    g.eager_close()


@pytest.fixture
def g(opened):
    yield opened
    opened.checked(opened.eager_reset)


def call(g, name, arguments):
    return getattr(g, name)(*(g.put(x) if isinstance(x, np.ndarray) else x for x in arguments))


@pytest.mark.parametrize(("name", "arguments", "expected"), CASES, ids=[c[0] for c in CASES])
def test_values(g, name, arguments, expected):
    result = g.get(call(g, name, arguments))
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(result, expected, 1e-5, 2e-6)
    else:
        np.testing.assert_array_equal(result, expected)


def test_a_variable_keeps_what_is_assigned(g):
    expected = ROW
    for _ in range(3):
        w = g.variable("w", ROW.shape, ROW)
        np.testing.assert_allclose(g.get(w), expected, 1e-6)
        g.backward(g.sum_all(g.multiply(g.sin(w), g.put(COLUMN))))
        g.assign(w, g.subtract(w, g.gradient_of(w)))
        g.checked(g.eager_reset)
        expected = expected - np.cos(expected) * COLUMN.sum()


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("add", [X, ROW[:4]], ["add", "3, 5, 7", "4"]),
        ("matmul", [X, Y, 0], ["matmul", "3, 5, 7"]),
        ("reshape", [X, (4, 4)], ["reshape", "3, 5, 7", "4, 4"]),
        ("sum", [X, 3, False], ["sum", "3, 5, 7"]),
        ("concatenate", [X, Y[:2], 1], ["concatenate", "2, 5, 7"]),
        ("slice", [X, 1, 2, 9], ["slice", "3, 5, 7"]),
        ("backward", [X], ["backward", "3, 5, 7"]),
        ("exp", [12345], ["exp"]),
    ],
)
def test_misuse_is_named_and_the_graph_goes_on(g, name, arguments, words):
    call(g, name, arguments)
    with pytest.raises(Refused) as refusal:
        g.checked(g.eager_reset)
    assert all(word in str(refusal.value) for word in words), refusal.value
    np.testing.assert_array_equal(g.get(g.put(X)), X)
