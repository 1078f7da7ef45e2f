"""OpenAI's biases and penalties, by its published formula, in Hugging Face's `generate`."""

import torch
import torch.nn.functional as F


def processed_answer(
    reference, prompt, vectors, length, logit_bias=(), frequency_penalty=0, presence_penalty=0
):
    """Return `length` greedy tokens, and the model's own log-probabilities of them."""

    def process(answer, logits):  # given embeddings, `generate` passes only the new ids
        counts = F.one_hot(answer, logits.shape[1]).sum(1)
        logits = logits - counts * frequency_penalty - (counts > 0) * presence_penalty
        for token, bias in dict(logit_bias).items():
            logits[:, int(token)] += bias
        return logits

    with torch.no_grad(), reference.embedded(reference.ids(prompt), vectors) as x:
        [tokens] = reference.model.generate(
            inputs_embeds=x,
            max_new_tokens=length,
            do_sample=False,
            eos_token_id=-1,
            pad_token_id=0,
            logits_processor=[process],
        ).tolist()
    return tokens, reference.log_probs(prompt, vectors, tokens)
