"""A library's model decodes to its evaluated loss, or decoding refuses it by name."""

import json

import numpy as np
import pytest

MODEL = """
#include <blutrain/blutrain.h>
static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens, bt_value places)
{
    bt_value words = bt_table(g, "words", c->vocab, c->embed, 0.5);
    bt_value x = bt_embedding(g, words, tokens);
    const bt_shape shape = bt_shape_of(g, x);
    const bt_dim B = shape.dims[0], T = shape.dims[1], D = c->embed;
    bt_value qkv = bt_linear(g, "qkv", x, BT_DIMS(c->kv_heads, c->qkv, c->head),
                             (bt_linear_options){0.3, false});
    qkv = bt_attention(g, bt_rope(g, qkv, places, c->rope), BT_MASK_CAUSAL, 0);
    x = bt_add(g, x, bt_linear(g, "out", qkv, BT_DIMS(D), (bt_linear_options){0.3, false}));
    bt_scope_begin(g, "extra");
    x = %s;
    bt_scope_end(g);
    return (bt_prediction){x, words};
}
const bt_model_library bt_library = {BT_LIBRARY_VERSION, build};
"""
MIXING = {
    "scores": "bt_matmul(g, bt_matmul(g, x, x, BT_SECOND_TRANSPOSED), x, BT_PLAIN)",
    "mean": "bt_add(g, x, bt_mean(g, x, 1, true))",
    "batch": "bt_add(g, x, bt_mean(g, x, 0, true))",
    "shift": "T.size < 2 ? x : bt_concatenate(g, bt_slice(g, x, 1, 0, 1), "
    "bt_slice(g, x, 1, 0, T.size - 1), 1)",
    "pool": "bt_reshape(g, bt_max_pool(g, x, (bt_window){{{3, 1, 1}}}), shape)",
    "indices": "bt_add(g, x, bt_reshape(g, bt_indices(g, T), BT_DIMS(T, {1, BT_ROLE_NONE})))",
    "flattened": "bt_reshape(g, bt_softmax(g, bt_reshape(g, x, "
    "BT_DIMS(B, {T.size * D.size, BT_ROLE_NONE})), -1), shape)",
}
# Merging the tokens with other dims, and splitting them out again, mixes nothing.
PER_TOKEN = (
    "bt_reshape(g, bt_softmax(g, bt_reshape(g, x, "
    "BT_DIMS({B.size * T.size * 2, BT_ROLE_NONE}, {D.size / 2, BT_ROLE_NONE})), -1), shape)"
)
TEXT = "mixing tokens up"


@pytest.fixture
def train(project, outside):
    def with_layer(name, layer):
        folder, build = outside
        (folder / f"{name}.c").write_text(MODEL % layer)
        build(f"cc -shared -fPIC {name}.c $(pkg-config --cflags --libs blutrain) -o {name}.so")
        (project.folder / "text.txt").write_text(TEXT)
        (project.folder / "long.txt").write_text(TEXT * 4)
        sizes = {"layers": 1, "width": 16, "heads": 2, "context": 32}
        project.spec["model"] = {"library": str(folder / f"{name}.so")} | sizes
        project.spec["data"] = {"train": "long.txt", "tokenizer": "bytes"}
        project.spec["train"] |= {"steps": 2, "batch": 1}
        project.train("run")

    return with_layer


@pytest.mark.parametrize("name", MIXING)
def test_a_layer_that_mixes_tokens_is_refused(project, train, name):
    train(name, MIXING[name])
    error = project.bt("generate", "run", "--prompt=mix", status=2).stderr
    assert "in extra.*" in error and "has no KV cache" in error


def test_a_per_token_layer_decodes_to_its_evaluated_loss(project, train):
    train("per_token", PER_TOKEN)
    request = {"prompt": TEXT, "max_tokens": 0, "echo": True, "logprobs": 0}
    (project.folder / "requests.jsonl").write_text(json.dumps(request))
    reply = json.loads(project.bt("generate", "run", "--prompts=requests.jsonl").stdout)
    decoded = -np.mean(reply["choices"][0]["logprobs"]["token_logprobs"][1:])
    settings = {"data.validation": "text.txt", "data.sequence": len(TEXT) - 1}
    evaluated = json.loads(project.bt("eval", *project.arguments("run", settings), "--json").stdout)
    assert decoded == pytest.approx(evaluated["loss"], abs=1e-5)
