"""What `bt data tokenize` does, with the tokenizers library or, for a model's folder of chats,
with apply_chat_template. Prints its seconds after imports."""

import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

BATCH = 1000


def main(source: str, definition: str, output: str) -> None:
    started, parts = time.perf_counter(), []
    tokenizer = Tokenizer.from_file(definition)
    end = tokenizer.token_to_id("</s>" if tokenizer.token_to_id("<mask>") else "<|endoftext|>")
    with open(source) as lines:
        while texts := [json.loads(line)["text"] for line in itertools.islice(lines, BATCH)]:
            for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False):
                parts.append(np.array([*encoding.ids, end], np.uint16))
    np.save(output, np.concatenate(parts))
    print(time.perf_counter() - started)


def chats(source: str, folder: str, output: str) -> None:
    from transformers import PreTrainedTokenizerFast

    started, parts = time.perf_counter(), []
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    with open(source) as lines:
        while rows := [json.loads(line)["messages"] for line in itertools.islice(lines, BATCH)]:
            for ids in tokenizer.apply_chat_template(rows, return_dict=False):
                parts.append(np.array(ids, np.uint16))
    np.save(output, np.concatenate(parts))
    print(time.perf_counter() - started)


if __name__ == "__main__":
    (chats if Path(sys.argv[2]).is_dir() else main)(*sys.argv[1:])
