"""The peer of `bench_extract.py`: a plain Hugging Face loop that writes activations to Parquet.

It tokenizes on all cores, builds no block past the last that it reads, cuts each document at its
last chosen token, and batches by length. Padding is on the right, so attention needs no mask and
takes the flash kernel. Each batch is written while the GPU runs the next.
"""

import argparse
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from processes import mark_loaded
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, AutoTokenizer

POSITIONS, MIN_CONTEXT, MAX_CONTEXT, LABEL_TOKENS = 10, 8, 2048, 8
BATCH_TOKENS = 16384


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "tokenizer", "text", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("layer", type=int)
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    config = AutoConfig.from_pretrained(args.model)
    config.num_hidden_layers = args.layer + 1
    with torch.device(device):
        model = AutoModel.from_config(config, dtype=dtype).eval()  # which draws the weights
    model.norm = torch.nn.Identity()
    mark_loaded()

    texts = args.text.read_text().splitlines()
    found = tokenizer(texts, truncation=True, max_length=MAX_CONTEXT, return_attention_mask=False)
    ids = found["input_ids"]
    places = [sorted(random.sample(range(MIN_CONTEXT - 1, len(row)), POSITIONS)) for row in ids]
    vector = pa.list_(pa.float32(), config.hidden_size)
    columns = {"doc_id": pa.int64(), "text": pa.string(), "label": pa.string(), "vector": vector}

    def write(rows: list[tuple[int, int]], vectors: torch.Tensor) -> None:
        values = [
            [row for row, _ in rows],
            [texts[row][: found.token_to_chars(row, at).end] for row, at in rows],
            tokenizer.batch_decode([ids[row][: at + 1][-LABEL_TOKENS:] for row, at in rows]),
            pa.FixedSizeListArray.from_arrays(vectors.flatten().numpy(), config.hidden_size),
        ]
        file.write_table(pa.table(values, schema=file.schema))

    with (
        pq.ParquetWriter(args.output, pa.schema(columns), use_dictionary=False) as file,
        ThreadPoolExecutor(1) as writer,
    ):
        writes = []
        for batch in by_length([wanted[-1] + 1 for wanted in places]):
            tokens = pad_sequence([torch.tensor(ids[i][: places[i][-1] + 1]) for i in batch], True)
            index = torch.tensor([places[row] for row in batch], device=device)
            hidden = model(tokens.to(device), use_cache=False).last_hidden_state
            vectors = hidden.take_along_dim(index[..., None], 1).float().cpu()
            rows = [(row, at) for row in batch for at in places[row]]
            writes.append(writer.submit(write, rows, vectors))
        for done in writes:
            done.result()


def by_length(lengths: list[int]) -> Iterator[list[int]]:
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while order:
        count = BATCH_TOKENS // lengths[order[0]]
        yield order[:count]
        order = order[count:]


if __name__ == "__main__":
    main()
