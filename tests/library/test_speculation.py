"""A reply with drafts equals one without, in its tokens and in every logit that was sampled from."""

from unittest import mock

import pytest

from pillion.engine import Constraint, Engine, GenerationError, SettingError
from pillion.engine.scheduling.guessing import Guesser
from pillion.engine.scheduling.step_costs import StepCosts
from pillion.engine.text import Generation
from tests.support.engines import recorded_logits, token_ids

FEW_LETTERS = dict.fromkeys(b"abc", 100.0)
REQUESTS = [
    {"temperature": 0},
    {"seed": 3, "temperature": 1.5, "logprobs": 3},
    {"seed": 4, "repeat_penalty": 1.3, "frequency_penalty": 0.4},
    {"seed": 5, "temperature": 5, "logit_bias": FEW_LETTERS, "stop": ["abca"]},
    {"seed": 6, "constraint": Constraint("regex", r"([a-f]{3}-[0-9]{2} ){7}")},
]


@pytest.fixture(autouse=True)
def steady_costs(monkeypatch):
    """What is drafted must not depend on the machine's load."""
    monkeypatch.setattr(StepCosts, "record", lambda *_: None)


def replies(engine, **options):
    with recorded_logits() as logits:
        reply = engine.complete(token_ids(0, 40), max_tokens=90, ignore_eos=True, **options)
        return (list(reply.deltas()), reply.outcome.finish_reason, reply.outcome.stop_string, logits), reply


def knowing(sequence):
    """Random weights repeat nothing worth guessing, so the guesses come from the plain reply, some of them spoilt."""

    def guesses(_, tokens):
        return ((token ^ (at % 13 == 0), 0.99) for at, token in enumerate(sequence + [0] * 20) if at >= len(tokens))

    return mock.patch.object(Guesser, "guesses", guesses)


@pytest.mark.parametrize("family", ["llama", "qwen35moe", "gemma3"])
def test_drafts_change_nothing_whatever_the_options(tiny_model, family):
    model = tiny_model(family)
    with Engine(model, threads=1, speculation=False) as plain, Engine(model, threads=1) as speculating:
        for options in REQUESTS:
            expected, first = replies(plain, **options)
            with knowing(first.prompt_tokens + first.tokens):
                result, second = replies(speculating, **options)
            assert result == expected
            assert first.outcome.drafted_tokens == 0 < second.outcome.accepted_tokens < second.outcome.drafted_tokens
            # What the drafts left in the cache serves the next turn.
            following = first.prompt_tokens + first.tokens + token_ids(1, 5)
            scores = [
                [each.logprob for each in engine.complete(following, max_tokens=2, seed=1, logprobs=2).deltas()]
                for engine in (plain, speculating)
            ]
            assert scores[0] == scores[1]
        totals = speculating.status().totals
        assert totals.steps < plain.status().totals.steps / 2
        assert totals.drafted_tokens > totals.accepted_tokens > totals.completion_tokens / 2


def test_a_failure_within_a_draft_keeps_the_tokens_before_it(tiny_model, monkeypatch):
    step = Generation.step
    with Engine(tiny_model("qwen35moe"), threads=1) as engine:
        (expected, *_), first = replies(engine, temperature=0)
        monkeypatch.setattr(Generation, "step", lambda self, *row: 1 / 0 if len(self.tokens) == 4 else step(self, *row))
        deltas = []
        with knowing(first.prompt_tokens + first.tokens), pytest.raises(GenerationError):
            deltas.extend(engine.complete(first.prompt_tokens, temperature=0, ignore_eos=True).deltas())
        assert deltas == expected[:4]
        assert engine.status().memory.state_active == 0


@pytest.mark.parametrize(("family", "draft_family"), [("llama", "llama"), ("gemma3", "gemma3"), ("qwen35moe", "llama")])
def test_a_draft_model_changes_nothing_and_is_always_right_about_itself(tiny_model, monkeypatch, family, draft_family):
    monkeypatch.setattr(StepCosts, "plain_seconds", lambda *_: 1000.0)
    monkeypatch.setattr(Guesser, "guesses", lambda *_: iter(()))
    prompts = token_ids(0, 300), token_ids(0, 300)[:150] + token_ids(1, 20)
    results = []
    for settings in ({"speculation": False}, {"draft": tiny_model(draft_family)}):
        with Engine(tiny_model(family), threads=1, context=360, **settings) as engine, recorded_logits() as logits:
            texts = [engine.complete(prompt, max_tokens=70, temperature=0).text() for prompt in prompts]
            results.append((texts, logits))
            totals = engine.status().totals
    assert results[0] == results[1]
    assert totals.drafted_tokens > 10
    assert (totals.accepted_tokens == totals.drafted_tokens) == (family == draft_family)


def test_a_draft_model_counts_in_the_memory_and_an_unsuitable_one_is_refused(tiny_model, smollm):
    with Engine(tiny_model(), threads=1) as alone, Engine(tiny_model(), threads=1, draft=tiny_model()) as drafting:
        assert drafting.status().memory.workspace - alone.status().memory.workspace > alone.status().memory.weights
    with pytest.raises(SettingError, match="recurrent"):
        Engine(tiny_model(), draft=tiny_model("qwen35moe"))
    with pytest.raises(SettingError, match="vocabulary"):
        Engine(tiny_model(), draft=smollm)
    with pytest.raises(SettingError, match="turned off"):
        Engine(tiny_model(), draft=tiny_model(), speculation=False)


def test_a_real_model_quotes_in_fewer_steps(smollm):
    passage = "The ferry leaves the north pier at seven each morning, unless the wind is too strong for the crossing."
    texts, steps = [], []
    for speculation in (False, True):
        with Engine(smollm, threads=1, speculation=speculation) as engine:
            prompt = f'The notice said: "{passage}"\nShe read it aloud, word for word: "The ferry'
            texts.append(engine.complete(prompt, max_tokens=19, temperature=0).text())
            steps.append(engine.status().totals.steps)
    assert texts[0] == texts[1]
    assert steps[1] < steps[0] / 2
