"""The losses that Hugging Face gives the tiny data, with nothing of ours in between."""

import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
import transformers

from tests.reference import blocks_of, injected, load_reference
from tests.tiny import WIDTH


@torch.no_grad()
def verbalizer_loss(model_folder, data, mode):
    model, total, count = load_reference(model_folder), 0.0, 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
    for row in pq.read_table(data).to_pylist():
        question = row["prompt"][0]["content"].replace("<INJECT>", "ω")
        prompt = tokenizer.encode(f"<s>user\n{question}</s><s>assistant\n")
        response = tokenizer.encode(f"{row['response']}</s>")
        tokens, site = torch.tensor([prompt + response]), prompt.index(tokenizer.encode("ω")[0])
        vector = 5 * F.normalize(torch.tensor([row["activation_vector"]]))
        with injected(model, tokens, [(0, site)], vector, mode) as embeddings:
            logits = model(inputs_embeds=embeddings).logits[0, len(prompt) - 1 : -1]
        total += F.cross_entropy(logits, torch.tensor(response), reduction="sum").item()
        count += len(response)
    return total / count


@torch.no_grad()
def untrained_reconstructor_scores(model_folder, data, layer):
    """Return MSE and FVE where the value head is the identity."""
    model, predictions = load_reference(model_folder), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
    blocks_of(model)[layer].register_forward_hook(lambda _, x, out: predictions.append(out[0, -1]))
    rows = pq.read_table(data).to_pylist()
    for row in rows:
        text = f"Summary of the following text: <text>{row['response']}</text> <summary>"
        model(torch.tensor([tokenizer.encode(text)]))
    targets = torch.tensor([row["activation_vector"] for row in rows])
    predicted, targets = (F.normalize(v) * WIDTH**0.5 for v in (torch.stack(predictions), targets))
    mse = F.mse_loss(predicted, targets).item()
    return mse, 1 - mse / (targets - targets.mean(0)).square().mean().item()
