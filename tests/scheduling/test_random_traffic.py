"""Seeded arrivals, drafts, cancels, failures and evictions in little memory. The model checks each state it reads."""

import random

import pytest

from pillion.engine.scheduling import marks, scheduler
from tests.support.simulation import KINDS, Simulation, Soothsayer, continuation, text

CONTEXT = 640


def random_request(rng, simulation, earlier):
    """Often part of an earlier prompt and its reply, so that prompts fork everywhere."""
    known = rng.choice(earlier).tokens if earlier and rng.random() < 0.8 else []
    known = known[: rng.choice([len(known), rng.randint(0, len(known)), 64 * rng.randint(0, 6)])]
    prompt = (known + text(rng.randrange(6), rng.choice([1, 20, 200]))[: rng.randint(not known, 200)])[: CONTEXT - 1]
    system, question = sorted(rng.randint(0, len(prompt)) for _ in range(2))
    request = simulation.submit(
        prompt,
        min(rng.choice([0, 1, 5, 150]), CONTEXT - len(prompt)),
        priority=rng.choice([0, 0, 1]),
        scope=rng.choice(["", "", "", "imported"]),
        scores_prompt=rng.random() < 0.05,
        system_tokens=system,
        boundaries=(question,),
    )
    lies = rng.choice([0, 0.1, 0.5])
    request.guesser = Soothsayer(lambda _: rng.random() < lies)
    return request


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", KINDS)
def test_no_page_leaks_and_no_request_sees_anothers_state(kind, seed, monkeypatch):
    monkeypatch.setattr(scheduler, "REPLY_RESERVE", 8)
    monkeypatch.setattr(marks, "INTERVAL", 128)
    rng = random.Random(seed)
    simulation = Simulation(
        kind,
        context=CONTEXT,
        tokens=rng.choice([CONTEXT, 1024, 4096]),
        seats=rng.choice([1, 3, 12]),
        batch=rng.choice([48, 256]),
        cache_tokens=rng.choice([None, 256]),
        speculation=seed % 3 > 0,
    )
    requests, dropped = [], set()
    for _ in range(250):
        live = simulation.scheduler.waiting + simulation.scheduler.running
        chance = rng.random()
        if chance < 0.25 and len(live) < 8:
            requests.append(random_request(rng, simulation, requests))
        elif chance < 0.3 and live:
            dropped.add(victim := rng.choice(live))
            simulation.scheduler.remove(victim, intact=rng.random() < 0.7)
        elif chance < 0.32 and requests:
            simulation.cache.forget(rng.choice(requests).tokens)
        simulation.step()
        simulation.check_books()
    simulation.settle()
    simulation.check_books()

    assert set(simulation.finished) == set(requests) - dropped
    for request in simulation.finished:
        prompt = request.tokens[: request.prompt_tokens]
        assert request.tokens == prompt + continuation(prompt, request.max_length - len(prompt))
    # Whatever is still cached must make way for a request that needs a whole context.
    simulation.serve(text(99, CONTEXT - 1))
