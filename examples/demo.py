"""Ranks sentences against a question with MiniLM, and builds the same model for two AMD chips.

`make demo` runs it. To ask your own: python examples/demo.py "QUESTION" "SENTENCE" "SENTENCE"...
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import redkiln

MODEL = "Xenova/all-MiniLM-L6-v2"
CHIPS = ["gfx1100", "gfx1030"]
BUNDLE = Path("build/minilm.rkb")
QUESTION = "How is pottery hardened?"
SENTENCES = [
    "The train to Lyon leaves at nine.",
    "Bread is baked in a hot oven.",
    "A graphics card runs thousands of threads at once.",
    "Clay is fired in a kiln until it turns to ceramic.",
    "Cats sleep for most of the day.",
]


def download(name: str) -> str:
    try:
        return hf_hub_download(MODEL, name)
    except Exception as error:  # The hub's client and its HTTP library raise many kinds.
        sys.exit(
            f"Cannot download {name} of {MODEL} from Hugging Face: {error}\n"
            "The demo needs the network once. Check the connection, and HF_ENDPOINT and HF_HUB_OFFLINE if they are set."
        )


def tokenize(tokenizer_file: str, texts: list[str]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.enable_padding()  # To the longest text: the file asks for a fixed length.
    rows = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([row.ids for row in rows], np.int64),
        "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
        "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
    }


def similarities(states: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The cosine of the first text's mean token with that of each other text."""
    vectors = (states * mask[..., None]).sum(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors[1:] @ vectors[0]


def main(question: str = QUESTION, *sentences: str) -> None:
    sentences = sentences or tuple(SENTENCES)
    print(f"Fetching {MODEL} (90 MB the first time).", flush=True)
    model = download("onnx/model.onnx")
    feed = tokenize(download("tokenizer.json"), [question, *sentences])
    shapes = {name: array.shape for name, array in feed.items()}

    start = time.perf_counter()
    program = redkiln.compile(model, shapes=shapes)
    print(f"Device: {program.device.reason}")
    print(f"Compiled {len(program.kernels)} kernels in {time.perf_counter() - start:.1f} s.")

    scores = similarities(program.run(feed)["last_hidden_state"], feed["attention_mask"])
    print(f"\n{question}")
    for score, sentence in sorted(zip(scores, sentences, strict=True), reverse=True):
        print(f"  {score:5.2f}  {sentence}")
    texts, tokens = feed["input_ids"].shape
    milliseconds = 1e3 * statistics.median(program.time(feed))
    print(f"\nA run of {texts} texts of {tokens} tokens takes {milliseconds:.2f} ms.", flush=True)

    start = time.perf_counter()
    BUNDLE.parent.mkdir(exist_ok=True)
    redkiln.build(model, CHIPS, shapes=shapes, precision="fp16").save(BUNDLE)
    print(f"Built {BUNDLE} in fp16 for {' and '.join(CHIPS)} in {time.perf_counter() - start:.1f} s.")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except redkiln.Error as error:
        sys.exit(f"redkiln: error: {error}")
