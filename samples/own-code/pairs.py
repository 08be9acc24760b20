import torch

import makelm


class MinimalPairs(makelm.Benchmark):
    """Preferred: how often the grammatical sentence is the likelier one."""

    per_token: bool = False  # A setting of the entry, which a matrix can vary.

    columns = ("good", "bad")
    metrics = (
        makelm.Metric("preferred", higher_is_better=True, scale=100),
        makelm.Metric("margin", higher_is_better=True, title="margin (nats)"),
    )

    def score(self, model, tokenizer, row):
        good, bad = (self.log_likelihood(model, tokenizer, row[name]) for name in self.columns)
        return {"preferred": good > bad, "margin": good - bad}

    def log_likelihood(self, model, tokenizer, text):
        ids = [tokenizer.eos_token_id, *tokenizer(text, add_special_tokens=False).input_ids]
        ids = torch.tensor([ids], device=model.device)
        each = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        return each.mean() if self.per_token else each.sum()
