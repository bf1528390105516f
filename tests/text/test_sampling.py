import math

import numpy as np
import pytest

from pillion.engine.errors import GenerationError
from pillion.engine.options import Options
from pillion.engine.sampling import Sampler, top_indices

OFF = {"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 1}


def peaked(size, seed=0):
    random = np.random.default_rng(seed)
    logits = random.standard_normal(size).astype(np.float32)
    logits[random.choice(size, 12, replace=False)] = np.linspace(10, 7, 12)
    return logits


def plain_probabilities(logits, top_k, top_p, min_p, temperature):
    """The filters as they are defined, on a sorted vocabulary in float64."""
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    shares = np.exp(logits[order].astype(float))
    shares /= shares.sum()
    order = order[(np.cumsum(shares) - shares < top_p) & (shares >= min_p * shares[0])]
    probabilities = np.zeros(len(logits))
    probabilities[order] = np.exp(logits[order].astype(float) / temperature)
    return probabilities / probabilities.sum()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 5},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"temperature": 0.4},
        {"top_k": 9, "top_p": 0.8, "temperature": 3},
        {"top_p": 0.7, "min_p": 0.1, "temperature": 2},
        {"top_p": 0.97, "temperature": 1.3},
    ],
)
def test_tokens_are_drawn_as_often_as_the_definition_says(settings):
    logits, draws = peaked(3001), 3000
    expected = plain_probabilities(logits, **OFF | settings)
    sampler = Sampler(Options(seed=1, **OFF | settings))
    counts = np.bincount([sampler.sample(logits) for _ in range(draws)], minlength=len(logits))
    assert not counts[expected == 0].any()
    likely = expected > 0.004
    assert counts[likely].all()
    for seen, share in [
        *zip(counts[likely], expected[likely], strict=True),
        (sum(counts[~likely]), sum(expected[~likely])),
    ]:
        assert abs(seen - draws * share) <= 4 * math.sqrt(draws * share)


@pytest.mark.parametrize(("size", "count"), [(5, 9), (2047, 40), (49155, 40), (49155, 2000), (250_001, 1)])
def test_top_indices_equal_a_stable_sort_even_with_ties(size, count):
    logits = np.random.default_rng(size).standard_normal(size).astype(np.float32).round(1)
    logits[-1] = 9
    assert top_indices(logits, count).tolist() == np.argsort(-logits, kind="stable")[:count].tolist()


def test_a_seed_repeats_and_its_absence_does_not():
    def draws(seed):
        sampler = Sampler(Options(seed=seed))
        return [sampler.sample(peaked(500)) for _ in range(40)]

    assert draws(7) == draws(7) != draws(8)
    assert draws(None) != draws(None)
    assert draws(-1) != draws(-1)


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1e-30}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
def test_settings_that_leave_one_token(settings):
    logits = peaked(5000)
    assert {Sampler(Options(**OFF | settings)).sample(logits) for _ in range(20)} == {logits.argmax()}


@pytest.mark.parametrize(
    ("settings", "logits", "history", "winner"),
    [
        ({"repeat_penalty": 2}, [3, 2, 0], [0], 1),
        ({"repeat_penalty": 2}, [3, 1, 0], [0, 0], 0),
        ({"repeat_penalty": 2}, [-1, -1.5, -9], [0], 1),
        ({"repeat_penalty": 2, "repeat_last_n": 2}, [3, 2, 0], [0, 2, 2], 0),
        ({"repeat_penalty": 2, "repeat_last_n": -1}, [3, 2, 0], [0] + [2] * 99, 1),
        ({"repeat_penalty": 2, "repeat_last_n": 0}, [3, 2, 0], [0], 0),
        ({"presence_penalty": 0.6}, [3, 2, 0], [0, 0], 0),
        ({"presence_penalty": 1.1}, [3, 2, 0], [0], 1),
        ({"frequency_penalty": 0.6}, [3, 2, 0], [0, 0], 1),
        ({"logit_bias": {2: 3.5}}, [3, 2, 0], [], 2),
        ({"logit_bias": {0: -math.inf}}, [3, 2, 0], [], 1),
    ],
)
def test_penalties_and_bias(settings, logits, history, winner):
    sampler = Sampler(Options(temperature=0, **settings), prompt=history[:1])
    for token in history[1:]:
        sampler.accept(token)
    logits = np.array(logits, np.float32)
    logits.flags.writeable = False
    assert sampler.sample(logits) == winner


def test_banned_and_disallowed_tokens_are_never_drawn():
    logits = np.zeros(3000, np.float32)
    sampler = Sampler(Options(logit_bias={1: 100}, **OFF), banned=range(2990))
    assert {sampler.sample(logits, np.arange(3000) % 2 == 1) for _ in range(200)} == set(range(2991, 3000, 2))
    with pytest.raises(GenerationError, match="ruled out"):
        sampler.sample(logits, np.arange(3000) < 5)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_logits_that_are_not_finite_are_an_error(bad):
    logits = peaked(5000)
    logits[4999] = bad
    with pytest.raises(GenerationError, match="not finite"):
        Sampler(Options(temperature=0)).sample(logits)
