"""Whatever the cache, the batch or the memory did to a request, its logits are those of a cold run alone."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise

import numpy as np
import pytest

from pillion.engine import Conversation, Engine
from pillion.engine.errors import StateLostError
from pillion.engine.scheduling import scheduler
from tests.support.engines import backend_of, recorded_logits, token_ids

SYSTEM = {"role": "system", "content": "You keep the house. " * 12}
SEEDED = {"seed": 1, "ignore_eos": True}


@pytest.fixture(params=["llama", "qwen35moe", "gemma3"])
def model(request, tiny_model):
    return tiny_model(request.param)


def cold_logits(model, sequences, **settings):
    """The logits after each sequence, from a prefill that finds nothing cached."""
    with Engine(model, threads=1, **settings) as engine, recorded_logits() as logits:
        for tokens in sequences:
            assert engine.complete(tokens, max_tokens=1).outcome.cached_tokens == 0
            engine.forget(tokens)
    return logits


def six_turns(engine, alter):
    """Replies are held to letters, which survive the way back through text."""
    letters = dict.fromkeys(engine.tokenize("abcdefgh", bos=False), 100.0)
    messages, replies = [SYSTEM], []
    for turn in range(6):
        messages.append({"role": "user", "content": f"Is lamp {turn} on?"})
        replies.append(engine.chat(messages, max_tokens=9, logit_bias=letters, **SEEDED))
        messages.append({"role": "assistant", "content": alter(replies[-1].text())})
    return replies


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize("altered", [False, True])
def test_a_conversation_equals_a_cold_run_and_computes_only_the_changed_turn(model, altered, cache_type):
    with Engine(model, threads=1, cache_type=cache_type) as engine, recorded_logits() as warm:
        replies = six_turns(engine, str.upper if altered else str)
    for before, reply in pairwise(replies):
        reused = reply.outcome.cached_tokens - len(before.prompt_tokens)
        assert reused in ((-1, 0) if altered else (8,))  # a long prompt's checkpoint is one token before its end
        assert (reply.outcome.cache_miss is not None) == altered
    ends = [sequence for reply in replies for sequence in (reply.prompt_tokens, reply.prompt_tokens + reply.tokens[:8])]
    assert cold_logits(model, ends, cache_type=cache_type) == {tuple(end): warm[tuple(end)] for end in ends}


def test_the_comparison_fails_if_the_restored_state_is_zeroed(model):
    with Engine(model, threads=1) as engine, recorded_logits() as warm:
        backend = backend_of(engine)
        if engine.summary.recurrent_state_bytes:
            backend.copy_slot = lambda source, slot: backend.write_slot(slot, np.zeros_like(backend.read_slot(source)))
        else:
            backend.copy_page = lambda pool, source, page: backend.write_page(
                pool, page, np.zeros_like(backend.read_page(pool, source))
            )
        first, second = (reply.prompt_tokens for reply in six_turns(engine, str)[:2])
    cold = cold_logits(model, [first, second])
    assert cold[tuple(first)] == warm[tuple(first)]
    assert cold[tuple(second)] != warm[tuple(second)]


def test_from_the_third_request_on_only_what_follows_a_clock_is_computed(model):
    head = SYSTEM["content"] + "It is "
    with Engine(model, threads=1) as engine, recorded_logits() as warm:
        replies = []
        for clock in ("10:15", "10:16", "10:20", "23:59"):
            messages = [{"role": "system", "content": f"{head}{clock}. Be brief."}, {"role": "user", "content": "Hi"}]
            replies.append(engine.chat(messages, max_tokens=1))
            replies[-1].wait()
        before_clock = engine.count_tokens(engine.render(Conversation(messages)).partition("23:59")[0])
    assert all(reply.outcome.cached_tokens >= before_clock for reply in replies[2:])
    assert "system prompt differs" in replies[3].outcome.cache_miss.reason
    assert cold_logits(model, [reply.prompt_tokens for reply in replies]) == warm


def test_replies_go_on_unchanged_after_the_backend_loses_its_state(model):
    def three_replies(engine):
        with recorded_logits() as logits:
            replies = [engine.complete(token_ids(seed, 90), max_tokens=20, **SEEDED) for seed in range(3)]
            return [reply.text() for reply in replies], logits

    def losing_forward(spans):
        if next(steps) != 10:
            return forward(spans)
        for span in spans:
            for pool, pages in enumerate(span.pages):
                backend.write_page(pool, pages[-1], np.zeros_like(backend.read_page(pool, pages[-1])))
        raise StateLostError("injected")

    with Engine(model, threads=1) as engine:
        undisturbed = three_replies(engine)
        backend, forward, steps = backend_of(engine), backend_of(engine).forward, count()
        backend.forward = losing_forward
        assert three_replies(engine) == undisturbed
        assert next(steps) > 10


def sixteen_replies(engine, clients):
    def ask(seed):
        prompt = token_ids(seed % 3, 40) + token_ids(seed, 5 + 3 * seed)
        return engine.complete(prompt, max_tokens=70, seed=seed, ignore_eos=True).text()

    with ThreadPoolExecutor(clients) as pool, recorded_logits() as logits:
        return list(pool.map(ask, range(16))), logits


def test_16_clients_get_their_solo_replies_also_on_4_seats_and_in_little_memory(model, monkeypatch):
    with Engine(model, threads=1, context=192) as engine:
        solo = sixteen_replies(engine, clients=1)
        memory, summary = engine.status().memory, engine.summary
    for parallel in (16, 4):
        with Engine(model, threads=1, context=192, parallel=parallel) as engine:
            assert sixteen_replies(engine, clients=16) == solo

    monkeypatch.setattr(scheduler, "REPLY_RESERVE", 1)
    state = 192 * (summary.state_bytes_per_token + summary.window_state_bytes // 24) + summary.recurrent_state_bytes
    with Engine(model, threads=1, context=192, memory=memory.weights + memory.workspace + 2 * state) as engine:
        assert sixteen_replies(engine, clients=16) == solo
        assert engine.status().totals.evicted_tokens > 0
