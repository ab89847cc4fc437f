"""transformers and ml_dtypes as oracles of serving. Run as a module, it writes the golden file."""

import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import tokenizers
import torch
import transformers

from tests.support import pretrained, serving

CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)


def greedy(model, tokenizer, text):
    ids = tokenizer(text, return_tensors="pt").input_ids
    ends = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    whole = model.generate(
        ids, do_sample=False, max_new_tokens=serving.GREEDY_TOKENS, eos_token_id=ends
    )[0]
    whole = whole[:-1] if whole[-1] in ends else whole
    scores = model(whole[None]).logits[0, :-1].log_softmax(-1)
    made = whole[ids.shape[1] :].tolist()
    return {
        "prompt": ids[0].tolist(),
        "tokens": made,
        "text": tokenizer.decode(made),
        "scores": [round(x, 5) for x in scores.gather(1, whole[1:, None]).ravel().tolist()],
        "last_alternatives": [round(x, 5) for x in scores[-1].topk(3).values.tolist()],
    }


def round_to_mxfp4(matrix):
    """The scale of OCP's rule or the next, whichever errs less."""
    blocks = matrix.reshape(-1, 32).astype("f8")
    least = 2 ** (np.floor(np.log2(np.abs(blocks).max(1, keepdims=True))) - 2)
    fine, coarse = (
        (blocks / scale).astype(ml_dtypes.float4_e2m1fn).astype("f8") * scale
        for scale in (least, 2 * least)
    )
    errors = [((x - blocks) ** 2).sum(1, keepdims=True) for x in (fine, coarse)]
    return np.where(errors[1] < errors[0], coarse, fine).reshape(matrix.shape).astype("f4")


@torch.no_grad()
def results(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.ByteLevel()
    chat = tokenizer.apply_chat_template(serving.MESSAGES, chat_template=CHAT_ML, tokenize=False)
    found = {"plain": [greedy(model, tokenizer, text) for text in serving.PROMPTS]}
    found["chat"] = greedy(model, tokenizer, chat)
    for name, weight in model.named_parameters():
        if "_proj" in name:
            weight.copy_(torch.tensor(round_to_mxfp4(weight.numpy())))
    return found | {"mxfp4": [greedy(model, tokenizer, text) for text in serving.PROMPTS[:6]]}


def test_the_golden_file_is_what_transformers_gives(tmp_path):
    live = results(serving.write_llama(tmp_path / "model"))
    stored = json.loads(serving.GOLDEN.read_text())
    for kind in ("plain", "mxfp4"):
        assert [each["tokens"] for each in live[kind]] == [each["tokens"] for each in stored[kind]]


def test_mxfp4_is_exactly_that_of_ml_dtypes_and_transformers(project):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = serving.write_llama(project.folder / "model")
    project.bt("export", folder, "packed", "--quantize=mxfp4")
    project.bt("export", "packed", "unpacked")
    packed, ours = (pretrained.read_tensors(project.folder / f) for f in ("packed", "unpacked"))
    for name, matrix in pretrained.read_tensors(folder).items():
        if "_proj" in name:
            parts = (torch.tensor(packed[f"{name}_{part}"][None]) for part in ("blocks", "scales"))
            theirs = convert_moe_packed_tensors(*parts)[0].T.float().cpu().numpy()
            np.testing.assert_array_equal(ours[name], theirs)
            np.testing.assert_array_equal(ours[name], round_to_mxfp4(matrix))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        made = results(serving.write_llama(Path(scratch) / "model"))
    serving.GOLDEN.write_text(json.dumps(made, separators=(",", ":")) + "\n")
