"""Writes sentencepiece_vectors.json: the ids and decoded texts that the `tokenizers` library gives
under SentencePiece-style pipelines, and with added tokens that strip or stand alone."""

import json
import random
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

from tests.data.make_tokenizer_vectors import FRAGMENTS

META = "\u2581"
ADDED = [
    AddedToken("<s>", special=True),
    AddedToken("</s>", special=True, rstrip=True),
    AddedToken("<mask>", special=True, lstrip=True),
    AddedToken("<n>", normalized=True),
]
WORDS = [
    AddedToken("LOSS", single_word=True, normalized=False),
    AddedToken("ing", single_word=True),
]
# The model has the first too, and the second can lie within what it strips.
OVERLAPPING = [
    AddedToken("e", normalized=True),
    AddedToken("\n", lstrip=True, rstrip=True, normalized=False),
]
PIECES = [*FRAGMENTS, META, "<s>", "</s>", "<mask>", "<n>", "<0x41>", "\u24b6", "ᚠ"]


def train(texts, size):
    """Merges stay within words, as SentencePiece's do, but for a few that cross a space."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.Metaspace()
    first = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=first, show_progress=False)
    left_to_bytes = str.maketrans("", "", "🦙\n\0")
    tokenizer.train_from_iterator([text.translate(left_to_bytes) for text in texts], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    for left, right in [(META, META), (",", META), ("s", META + "the")]:
        if right in model["vocab"]:
            model["vocab"].setdefault(left + right, len(model["vocab"]))
            model["merges"].append([left, right])
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def forms():
    """Each has its normalizer, pre-tokenizer, decoder, BPE options and further added tokens."""
    spaces = normalizers.Replace(" ", META)
    steps = [decoders.Replace(META, " "), decoders.ByteFallback(), decoders.Fuse()]
    plain, stripping = decoders.Sequence(steps), decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    fallback = {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
    words = pre.Split(Regex(r" ?\p{L}+"), "removed", invert=True)
    return {
        "llama2": (
            normalizers.Sequence([normalizers.Prepend(META), spaces]),
            None,
            stripping,
            fallback,
            [],
        ),
        "overlapping": (
            normalizers.Sequence([normalizers.Prepend(META), spaces]),
            None,
            stripping,
            fallback,
            OVERLAPPING,
        ),
        "mistral": (
            None,
            pre.Metaspace(prepend_scheme="first", split=False),
            stripping,
            fallback,
            [],
        ),
        "gemma": (spaces, pre.Split(" ", "merged_with_previous"), plain, fallback, []),
        "metaspace": (
            normalizers.NFC(),
            pre.Metaspace(),
            decoders.Metaspace(),
            {"unk_token": "<unk>"},
            WORDS,
        ),
        "fused unknown": (
            None,
            pre.Metaspace(prepend_scheme="never"),
            decoders.Metaspace(prepend_scheme="never"),
            fallback | {"byte_fallback": False},
            [],
        ),
        "splits": (
            None,
            pre.Sequence(
                [
                    pre.Split(" ", "merged_with_next"),
                    pre.Split("a", "merged_with_previous"),
                    pre.Split("s", "removed"),
                    words,
                ]
            ),
            plain,
            fallback,
            WORDS,
        ),
    }


def build(vocab, merges, form):
    normalizer, pre_tokenizer, decoder, options, added = forms()[form]
    tokenizer = Tokenizer(models.BPE(vocab, merges, **options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoder
    tokenizer.add_tokens(ADDED + added)
    return Tokenizer.from_str(tokenizer.to_str())


def vectors(vocab, merges, texts, decoded_count, names):
    rng = random.Random(2)
    found = {"model": {"vocab": vocab, "merges": merges}, "texts": texts, "forms": {}}
    for name in names:
        tokenizer = build(vocab, merges, name)
        definition = json.loads(tokenizer.to_str())
        del definition["model"]["vocab"], definition["model"]["merges"]
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        some = [*range(500), *range(len(vocab), tokenizer.get_vocab_size())]
        rows = ids[:decoded_count] + [rng.choices(some, k=6) for _ in range(decoded_count)]
        decoded = zip(rows, tokenizer.decode_batch(rows, skip_special_tokens=False), strict=True)
        found["forms"][name] = {"definition": definition, "ids": ids, "decoded": list(decoded)}
    return json.dumps(found, separators=(",", ":")) + "\n"


def main():
    rng = random.Random(1)
    texts = ["".join(rng.choices(PIECES, k=rng.randint(0, 20))) for _ in range(2000)]
    vocab, merges = train([text.replace("<0x41>", "") for text in texts], 520)
    path = Path(__file__).with_name("sentencepiece_vectors.json")
    path.write_text(vectors(vocab, merges, texts[:40], 16, forms()))


if __name__ == "__main__":
    main()
