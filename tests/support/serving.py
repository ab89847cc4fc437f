"""A small Llama with a chat tokenizer, and `bt serve` as a client sees it."""

import contextlib
import http.client
import json
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from tests.support import checkpoints
from tests.support.project import BUILD, ROOT
from tests.support.tokenizers import write_tokenizer

GOLDEN = ROOT / "tests/serving/golden.json"
CONTEXT, GREEDY_TOKENS = 320, 40
PROMPTS = ["The", "It was a dark night, and", "1 2 3 4 " * 4, "naïve café ☕", "Who's there? " * 30]
PROMPTS += [f"Chapter {n}: the end of the {'very ' * n}long day" for n in range(7)]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello!"}]
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def write_llama(folder, width=128, layers=2, context=CONTEXT, edit=lambda tensors: None, more=()):
    folder.mkdir()
    added = write_tokenizer(folder, "qwen", more)
    # The tokenizers library takes the é of this added token for one byte when it decodes.
    definition = folder / "tokenizer.json"
    definition.write_text(definition.read_text().replace(json.dumps("ée"), '"<|pad|>"'))
    vocab, rng = max(added.values()) + 1, np.random.RandomState(3)
    config = {"model_type": "llama", "vocab_size": vocab, "hidden_size": width}
    config |= {"intermediate_size": 3 * width, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"max_position_embeddings": context, "eos_token_id": added["<|im_end|>"]}
    (folder / "config.json").write_text(json.dumps(config))
    layer = {"self_attn.q_proj": (width, width), "self_attn.o_proj": (width, width)}
    layer |= {"self_attn.k_proj": (width // 2, width), "self_attn.v_proj": (width // 2, width)}
    layer |= {"mlp.gate_proj": (3 * width, width), "mlp.up_proj": (3 * width, width)}
    layer |= {"mlp.down_proj": (width, 3 * width)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {f"model.layers.{i}.{name}": s for i in range(layers) for name, s in layer.items()}
    shapes |= {"model.embed_tokens": (vocab, width), "lm_head": (vocab, width)}
    tensors = {
        f"{name}.weight": rng.normal(len(shape) == 1, 1.5 / shape[-1] ** 0.5, shape).astype("f4")
        for name, shape in (shapes | {"model.norm": (width,)}).items()
    }
    edit(tensors)
    checkpoints.write_safetensors(folder / "model.safetensors", tensors)
    return folder


def unpack(blocks, scales):
    """MXFP4 by its definition."""
    codes = np.stack([blocks & 15, blocks >> 4], -1).reshape(*scales.shape, 32)
    numbers = np.ldexp(E2M1[codes], scales[..., None].astype(int) - 127)
    return numbers.reshape(len(scales), -1).astype("f4")


class Server:
    def __init__(self, announcement, process=None):
        self.info, self.process = json.loads(announcement), process
        self.url = self.info["url"]
        self.key = Path(self.info["key_file"]).read_text().strip() if self.info["key_file"] else ""
        self.address = (urlsplit(self.url).hostname, urlsplit(self.url).port)

    def connect(self):
        return http.client.HTTPConnection(*self.address, timeout=120)

    def send(self, path, body=None, connection=None, key=None):
        connection = connection or self.connect()
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {self.key if key is None else key}"}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, status=200, **options):
        response = self.send(path, body, **options).getresponse()
        text = response.read().decode()
        assert response.status == status, text
        return json.loads(text) if "json" in response.getheader("Content-Type") else text

    def complete(self, **body):
        return self.ask("/v1/completions", body)

    def metrics(self):
        lines = [line.split() for line in self.ask("/metrics").splitlines() if line[0] != "#"]
        return {name.removeprefix("blutrain_serve_"): float(value) for name, value in lines}

    def resident_kib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmRSS:")[1].split()[0])


def hang_up(connection):
    connection.sock.shutdown(socket.SHUT_RDWR)
    connection.close()


@contextlib.contextmanager
def serving(model, *flags, **options):
    command = [BUILD / "bin/bt", "serve", model, "--port=0", "--name=tiny", "--json", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield Server(process.stdout.readline(), process)
        finally:
            process.terminate()
    assert process.returncode == 0
