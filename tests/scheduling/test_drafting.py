import random
from itertools import cycle, islice
from unittest.mock import Mock, patch

import pytest

from pillion.engine.scheduling.drafting import MOST_REPLIES, Drafter
from pillion.engine.scheduling.guessing import Guesser
from pillion.engine.scheduling.model_guessing import ModelGuesser
from pillion.engine.scheduling.request import Request
from pillion.engine.scheduling.step_costs import StepCosts
from tests.support.simulation import KINDS, Simulation, Soothsayer, continuation, text

QUOTING = text(0, 200) + text(0, 40)


def guessed(tokens, count):
    guesser = Guesser()
    guesser.follow(tokens)
    return [token for token, _ in islice(guesser.guesses(tokens), count)]


def drafted(drafter, tokens, room=100, others=0):
    request = Request(tokens=tokens, max_length=10_000)
    rooms = {request: room} | {Request(tokens=[0], max_length=10): 1 for _ in range(others)}
    return drafter.draft(rooms, most_rows=32).get(request, [])


def measured(cost_of_rows, is_recurrent=False, replies=1):
    drafter = Drafter(set(), is_recurrent)
    for rows in (replies, *[2, 4, 6, 8, 12, 16] * 3):
        if rows >= replies:
            drafter.costs.record(replies, rows, cost_of_rows(rows))
    return drafter


@pytest.mark.parametrize("seed", range(20))
def test_the_guess_follows_the_latest_of_the_longest_matches(seed):
    tokens = random.Random(seed).choices([0, 1, 0xD800, 262_143], k=150)
    matches = [(n, end) for n in range(1, 20) for end in range(n, 150) if tokens[end - n : end] == tokens[-n:]]
    assert guessed(tokens, 1) == [tokens[max(matches)[1]]]


def test_a_new_token_gives_no_guess_and_a_cycle_gives_many():
    assert guessed([1, 2, 3], 5) == guessed([1], 5) == []
    assert guessed([9, 1, 2, 1], 5) == [2, 1, 2, 1, 2]


def test_a_copy_is_followed_past_a_replaced_token_and_the_replacement_is_expected_again():
    source = [*range(100, 110), 7, *range(110, 115), 7, *range(115, 120), 7, *range(120, 125)]
    guesser, tokens = Guesser(), [*source, 1]

    def after(more):
        for token in more:
            tokens.append(token)
            guesser.follow(tokens)
        return [token for token, _ in islice(guesser.guesses(tokens), 6)]

    assert after([*range(100, 110), 8]) == [110, 111, 112, 113, 114, 7]
    assert after([110]) == [111, 112, 113, 114, 8, 115]
    assert after([111, 112, 113, 114, 7]) == [115, 116, 117, 118, 119, 7]


def test_chances_follow_how_often_guesses_were_right():
    def chance_after(tokens):
        guesser = Guesser()
        for end in range(1, len(tokens) + 1):
            guesser.follow(tokens[:end])
        return next(guesser.guesses(tokens))[1]

    # After one token that has been seen before, either the same token follows as then, or a new one.
    pairs = [token for n in range(40) for token in (100 + n, 200 + n, 300 + n)]
    right = [token for n in range(39) for token in (400 + n, 100 + n, 200 + n)]
    wrong = [token for n in range(39) for token in (400 + n, 100 + n, 500 + n)]
    assert chance_after([*pairs, *wrong, 999, 139]) < 0.05 < 0.5 < chance_after([*pairs, *right, 999, 139])


def test_drafts_are_as_long_as_measured_costs_make_worthwhile():
    free, usual, dear = (drafted(measured(lambda rows, c=c: 1 + c * (rows - 1)), QUOTING) for c in (0, 0.25, 1))
    assert len(free) > len(usual) > len(dear) == 0
    assert free == text(0, 200)[40 : 40 + len(free)]


def test_other_replies_and_a_recurrent_state_shorten_a_draft():
    def lengths(is_recurrent=False, others=0):
        costs = [lambda rows, c=c: 1 + c / 20 * (rows - 1) for c in range(20)]
        return sum(len(drafted(measured(cost, is_recurrent, 1 + others), QUOTING, others=others)) for cost in costs)

    assert lengths(others=3) < lengths() > lengths(is_recurrent=True)


def test_a_draft_keeps_to_its_room_and_stops_before_an_end_token():
    assert len(drafted(Drafter(set(), False), QUOTING, room=3)) == 3
    assert drafted(Drafter({QUOTING[43]}, False), QUOTING) == QUOTING[40:43]


def with_model(seconds_per_guess, answer, backlog=1):
    """A drafter whose plain step takes a second, and a model whose guesses are `answer`s."""
    model = Mock(backlog=lambda tokens: backlog, guess=Mock(side_effect=lambda tokens, count: [answer] * count))
    drafter = Drafter(set(), False, ModelGuesser(model))
    drafter.costs.record(1, 1, 1.0)
    clock = cycle([0.0, seconds_per_guess])
    return drafter, model, patch("pillion.engine.scheduling.model_guessing.perf_counter", lambda: next(clock))


@pytest.mark.parametrize(
    ("seconds", "is_right", "lengths"), [(0.1, True, (5, 15)), (0.1, False, (0, 0)), (99, True, (0, 0))]
)
def test_a_model_drafts_more_the_better_it_does_and_stops_when_wrong_or_slow(seconds, is_right, lengths):
    drafter, model, clock = with_model(seconds, answer=7 if is_right else 8)
    request = Request(tokens=[0], max_length=10_000)
    request.guesser = Mock(guesses=lambda tokens: iter(()))
    with clock:
        for _ in range(80):
            draft = drafter.draft({request: 100}, 32).get(request, [])
            request.tokens += [7] * (1 + len(draft) * is_right)
    assert model.guess.called
    assert lengths[0] <= len(draft) <= lengths[1]


def test_a_model_is_not_asked_while_the_look_up_does_better_or_the_prompt_is_long_and_the_reply_short():
    drafter, model, _ = with_model(0, answer=7)
    assert drafted(drafter, QUOTING)[0] == QUOTING[40]
    assert not model.guess.called
    drafter, model, _ = with_model(0, answer=7, backlog=400)
    request = Request(tokens=[0], max_length=10_000)
    request.tokens += range(1, 11)
    assert drafter.draft({request: 100}, 32) == {}
    request.tokens += range(11, 51)
    assert drafter.draft({request: 100}, 32)[request][0] == 7


def test_one_stalled_step_does_not_count_and_a_dear_size_is_tried_again_in_time():
    costs = StepCosts()
    for rows, seconds in [(1, 2), (4, 3), (4, 500), (4, 3)]:
        costs.record(1, rows, seconds)
    assert costs.of(1, 4) == 1.5
    for _ in range(5):
        costs.record(1, 4, 20)
    assert costs.of(1, 4) == 10
    assert costs.of(1, 8) == 22  # at the same cost for each row
    for _ in range(800):
        costs.record(1, 1, 2)
    assert costs.of(1, 4) < 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("wrong_every", "most_steps"), [(1000, 40), (11, 90), (1, 201)])
def test_right_guesses_save_steps_and_wrong_ones_leave_no_trace(kind, wrong_every, most_steps):
    simulation = Simulation(kind, speculation=True)
    request = simulation.submit(text(0, 50), reply=200)
    request.guesser = Soothsayer(lambda position: position % wrong_every == 0)
    simulation.settle()
    simulation.check_books()
    assert request.tokens[50:] == continuation(text(0, 50), 200)
    assert simulation.steps <= most_steps
    assert simulation.serve(request.tokens + text(1, 5)).cached_tokens == 249


def test_nothing_is_drafted_beside_a_prompt_or_many_replies():
    simulation = Simulation(parallel=8, speculation=True)
    replies = [simulation.submit(text(seed, 10), reply=100) for seed in range(MOST_REPLIES + 1)]
    for reply in replies:
        reply.guesser = Soothsayer(lambda position: False)
    simulation.step()
    assert simulation.step() == dict.fromkeys(replies, 1)
    for reply in replies[1:]:
        simulation.scheduler.remove(reply)
    assert simulation.step()[replies[0]] > 1
    simulation.submit(text(9, 1000))
    assert simulation.step()[replies[0]] == 1


def test_a_recurrent_model_does_not_give_up_its_last_checkpoints_for_a_draft():
    simulation = Simulation("hybrid", seats=2, speculation=True)
    request = simulation.submit(text(0, 50), reply=20, system_tokens=30)
    request.guesser = Soothsayer(lambda position: False)
    simulation.settle()
    assert simulation.serve(text(0, 30) + text(1, 5)).cached_tokens == 30
