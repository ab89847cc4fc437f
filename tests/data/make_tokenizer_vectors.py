"""Writes tokenizer_vectors.json: the ids that the `tokenizers` library gives to seeded texts.

One small vocabulary is tried under the pipeline of each model family.
"""

import json
import random
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

FRAGMENTS = [
    *["the", "train", "ing", "model", "s", "a", "aaaa", "Token", "LOSS", "'s", "'LL", "'t"],
    *[" "] * 8,
    *["  ", "\n", "\n\n", "\r\n", "\t", "\x0b", "\x1c", "\x00", "\x85", "\xa0", "\u180e", "\u3000"],
    *["1", "23", "4567", "½", "٣", ".", ",", "!?", "#", "<", "<|end", "_"],
    *["é", "e\u0301", "\u0301", "\u212b", "ſ", "ß", "данные", "学习", "한", "\u1112\u1161", "🦙"],
    *["。", "习。", "a\n"],
    *["<|endoftext|>", "<|im|>", "<|im|>x", "café"],
]
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def split_then_bytes(digits):
    split = pre.Split(Regex(SPLIT.replace("DIGITS", digits)), "isolated")
    return pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def main():
    rng = random.Random(1)
    texts = ["".join(rng.choices(FRAGMENTS, k=rng.randint(0, 24))) for _ in range(2000)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im|>", "<|im|>x"])
    tokenizer.add_tokens([AddedToken("ée", normalized=True)])

    bytes_only = pre.ByteLevel(add_prefix_space=False)
    forms = {
        "gpt2": (None, bytes_only, False),
        "prefix space": (None, pre.ByteLevel(add_prefix_space=True), False),
        "smollm2": (None, pre.Sequence([pre.Digits(individual_digits=True), bytes_only]), False),
        "llama3": (None, split_then_bytes(r"\p{N}{1,3}"), True),
        "qwen": (normalizers.NFC(), split_then_bytes(r"\p{N}"), False),
    }
    vectors = {"base": json.loads(tokenizer.to_str()), "texts": texts[:60], "forms": {}}
    for name, (normalizer, pre_tokenizer, ignore_merges) in forms.items():
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
        tokenizer.model.ignore_merges = ignore_merges
        saved = json.loads(tokenizer.to_str())
        loaded = Tokenizer.from_str(tokenizer.to_str())
        vectors["forms"][name] = {
            "pipeline": {key: saved[key] for key in ("normalizer", "pre_tokenizer")},
            "ignore_merges": ignore_merges,
            "ids": [loaded.encode(text).ids for text in vectors["texts"]],
        }
    path = Path(__file__).with_name("tokenizer_vectors.json")
    path.write_text(json.dumps(vectors, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
