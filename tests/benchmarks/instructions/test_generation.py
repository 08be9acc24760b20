from pathlib import Path
from unittest import mock

import pytest
import torch
from support.instructions import END, VOCAB_SIZE

from makelm.errors import UserError
from makelm.models import generation
from makelm.models.generation import generate_answers
from makelm.models.t5.fast_path import T5Decoder
from makelm.models.text_models import load_text_model

STEPS = 12
# Many end tokens, so that rows finish at different times.
ENDS = [END, *range(5, VOCAB_SIZE, 6)]


def lively(folder):
    """Small random weights would repeat one token, whatever the cache holds."""
    text_model = load_text_model(Path(folder))
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in text_model.model.parameters():
            if weight.ndim == 2:
                weight.normal_(std=0.1 if len(weight) == VOCAB_SIZE else 0.5)
    text_model.model.generation_config.eos_token_id = ENDS
    return text_model


def prompts(count=14):
    draws = torch.Generator().manual_seed(0)
    return [
        torch.randint(2, VOCAB_SIZE, (n * 7 % 23 + 2,), generator=draws).tolist()
        for n in range(count)
    ]


def one_by_one(text_model, batch):
    model, outputs = text_model.model.eval(), []
    for prompt in batch:
        ids = torch.tensor([prompt])
        made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=STEPS)
        new = made[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
        outputs.append(new[:-1] if new[-1] in ENDS else new)
    return outputs


@pytest.mark.parametrize("kind", ["t5", "t5-v1.1", "gpt2", "llama", "bart", "bloom"])
def test_answers_are_those_of_generate_on_each_prompt_alone(model_folder, kind):
    text_model, batch = lively(model_folder(kind)), prompts()
    expected = one_by_one(text_model, batch)
    assert len({len(ids) for ids in expected}) > 1
    assert bool(generation.decoder_class(text_model.model)) == (kind not in ("bart", "bloom"))
    texts = [text_model.codec.answer_text(*pair) for pair in zip(batch, expected, strict=True)]
    assert generate_answers(text_model, batch, STEPS) == texts
    assert generate_answers(text_model, batch, STEPS, max_rows=3) == texts


@pytest.mark.parametrize("kind", ["t5", "gpt2"])
def test_virtual_tokens_decode_alike_in_both_loops(model_folder, kind):
    text_model, batch = lively(model_folder(kind)), prompts()
    without = generate_answers(text_model, batch, STEPS)
    text_model.model.prompt_encoder, text_model.model.virtual_tokens = torch.nn.Embedding(3, 16), 3
    own = generate_answers(text_model, batch, STEPS)
    with mock.patch.object(generation, "decoder_class", lambda _: None):
        assert generate_answers(text_model, batch, STEPS) == own != without


def test_finished_rows_cost_nothing_more(model_folder):
    text_model, batch, widths = lively(model_folder("t5-v1.1")), prompts(), []
    lengths = [len(ids) for ids in one_by_one(text_model, batch)]
    text_model.model.lm_head.register_forward_hook(
        lambda _, given, __: widths.append(len(given[0]))
    )
    generate_answers(text_model, batch, STEPS)
    assert sum(widths) == sum(min(STEPS, length + 1) for length in lengths)


def test_the_padded_encoder_of_gpus_equals_the_unpadded_one(model_folder):
    model, batch = lively(model_folder("t5")).model.eval(), prompts(4)
    with torch.no_grad():
        decoder = T5Decoder(model, batch, 1)
        bias = model.encoder.block[0].layer[0].SelfAttention.compute_bias(30, 30)
        for prompt, padded in zip(batch, decoder._encode(batch, bias), strict=True):
            alone = model.encoder(torch.tensor([prompt])).last_hidden_state[0]
            torch.testing.assert_close(padded[: len(prompt)], alone, rtol=1e-4, atol=1e-4)


def test_a_checkpoints_own_decoding_settings_are_ignored(model_folder):
    text_model = lively(model_folder("bart"))
    greedy = generate_answers(text_model, prompts(4), STEPS)
    text_model.model.generation_config.update(num_beams=3, min_length=10, no_repeat_ngram_size=1)
    assert generate_answers(text_model, prompts(4), STEPS) == greedy


def test_overflow_is_no_answer(model_folder):
    text_model = load_text_model(Path(model_folder("t5")))
    text_model.model.encoder.final_layer_norm.weight.data.fill_(torch.inf)
    with pytest.raises(UserError, match=r"not finite.*bf16"):
        generate_answers(text_model, prompts(1), 2)


def test_answers_end_at_the_first_stop_text(model_folder):
    text_model = load_text_model(Path(model_folder("gpt2")))
    ids = text_model.codec.plain_ids("\n yes. No\nmore")
    with mock.patch.object(generation, "_decode", lambda *_: [ids]):
        assert generate_answers(text_model, [[9]], 9, stop=["\n"]) == ["\n yes. No"]
        assert generate_answers(text_model, [[9]], 9, stop=["\n", "."]) == ["\n yes"]


def test_t5_decodes_in_bf16(model_folder):
    model, batch = load_text_model(Path(model_folder("t5-v1.1"))).model.eval(), prompts(3)
    tokens = torch.tensor([0, 0, 0])
    with torch.no_grad():
        exact = T5Decoder(model, batch, 2).step(tokens)
        with torch.autocast("cpu", torch.bfloat16):
            rounded = T5Decoder(model, batch, 2).step(tokens)
    torch.testing.assert_close(rounded.float(), exact, rtol=0, atol=0.05 * exact.abs().max().item())


def test_an_answer_ends_where_the_chat_template_closes_its_turn(model_folder):
    text_model = load_text_model(Path(model_folder("llama")))
    tokenizer, turns = (
        text_model.tokenizer,
        "{% for m in messages %}{{ m.content }}CLOSE\n{% endfor %}",
    )
    tokenizer.add_tokens(["<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = turns.replace("CLOSE", "<|im_end|>")
    assert generation.end_ids(text_model) == [END, VOCAB_SIZE]
    for closing in (".", "{{ raise_exception('a system turn is expected') }}"):
        tokenizer.chat_template = turns.replace("CLOSE", closing)
        assert generation.end_ids(text_model) == [END]
