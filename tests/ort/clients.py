"""Uses RapidOCR or FastEmbed as their manuals say, and prints what they find. It knows nothing of redkiln."""

import json
import sys

LINES = ["The quick brown fox", "Invoice 2048 due 17 May", "kilns fire clay"]


def rapidocr():
    import numpy as np
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    picture = Image.new("RGB", (480, 224), "white")
    for number, line in enumerate(LINES):
        ImageDraw.Draw(picture).text((20, 20 + 64 * number), line, "black", ImageFont.load_default(32))
    result = RapidOCR(params={"Det.limit_side_len": 224})(np.asarray(picture))
    return {"text": result.txts, "numbers": [*result.scores], "boxes": result.boxes.tolist()}


def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import snapshot_download

    name, file = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
    folder = snapshot_download(name, allow_patterns=["*.json", file])
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384, file)
    vectors = TextEmbedding(name, specific_model_path=folder).embed([*LINES, "a", "long " * 40], batch_size=3)
    return {"numbers": [vector.tolist() for vector in vectors]}


if __name__ == "__main__":
    found = {"rapidocr": rapidocr, "fastembed": fastembed}[sys.argv[1]]()
    print(json.dumps({**found, "engine": sys.modules["onnxruntime"].InferenceSession.__module__}))
