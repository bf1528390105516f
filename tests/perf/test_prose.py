import zlib

import pytest

from perf.prose import LABELS, PromptWriter


def words(text):
    return len(text.split())


@pytest.mark.parametrize("tokens", [4, 16, 700, 11600])
def test_a_prompt_has_the_tokens_asked_for(tokens):
    assert words(PromptWriter(words, 1).prompt(tokens)) == tokens


def test_prompts_follow_the_seed_and_share_no_first_token(model):
    first, same, other = (PromptWriter(model.count_prompt, seed) for seed in (1, 1, 2))
    prompts = [first.prompt(64) for _ in LABELS]
    assert same.prompt(64) == prompts[0] != other.prompt(64)
    assert len({model.tokenizer.encode(prompt, add_bos=False)[0] for prompt in prompts}) == len(prompts)


def test_the_prose_is_varied():
    text = PromptWriter(words, 1).prompt(700)
    assert "{" not in text
    assert len(zlib.compress(text.encode())) > len(text) / 3
