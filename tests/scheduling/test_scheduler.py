import pytest

from pillion.engine.backend import Span
from pillion.engine.scheduling import scheduler
from pillion.engine.scheduling.pacing import Pacer, even_chunk
from tests.support.simulation import KINDS, Simulation, continuation, text


def test_a_step_has_one_token_of_every_reply_and_a_smaller_chunk_beside_them():
    simulation = Simulation()
    replies = [simulation.submit(text(seed, 10), reply=50) for seed in range(3)]
    assert simulation.step() == dict.fromkeys(replies, 10)
    long = simulation.submit(text(9, 3072))
    assert simulation.step() == dict.fromkeys(replies, 1) | {long: 48}
    for reply in replies:
        simulation.scheduler.remove(reply)
    assert simulation.step() == {long: 256}


def test_a_short_request_overtakes_a_long_prefill_and_has_the_step_to_itself():
    simulation = Simulation()
    simulation.submit(text(0, 3000))
    simulation.step()
    short = simulation.submit(text(1, 20))
    assert simulation.step() == {short: 20}
    assert simulation.finished == [short]


@pytest.mark.parametrize("priority", [0, 1])
def test_an_endless_stream_of_short_requests_does_not_starve_a_long_one(priority):
    simulation = Simulation(context=1024, parallel=2)
    long = simulation.submit(text(0, 1000))
    for seed in range(1, 200):
        while len(simulation.scheduler.waiting) < 3:
            simulation.submit(text(1000 * seed + len(simulation.scheduler.waiting), 100), priority=priority)
        simulation.step()
    assert 10 < simulation.finished.index(long) < 100


def test_priority_beats_length_and_arrival():
    simulation = Simulation(parallel=1)
    low, plain, high = (simulation.submit(text(n, 10 + 1000 * n), priority=n - 1) for n in range(3))
    simulation.settle()
    assert simulation.finished == [high, plain, low]


def test_a_request_waits_until_its_whole_reservation_fits():
    simulation = Simulation(context=1024, tokens=1024)
    first, second = (simulation.submit(text(seed, 100), reply=500) for seed in range(2))
    assert simulation.step() == {first: 100}
    assert simulation.scheduler.seats == 1
    simulation.settle()
    assert simulation.finished == [first, second]
    assert simulation.scheduler.pauses == 0


def test_replies_without_a_limit_reserve_2048_tokens_and_run_side_by_side():
    simulation = Simulation(context=32_768, tokens=16 * (64 + 2048), parallel=17)
    requests = [simulation.submit(text(seed, 10), reply=32_000) for seed in range(17)]
    assert simulation.step().keys() == set(requests[:16])


@pytest.mark.parametrize("kind", KINDS)
def test_replies_that_outgrow_memory_pause_and_resume_exactly(kind, monkeypatch):
    monkeypatch.setattr(scheduler, "REPLY_RESERVE", 30)
    simulation = Simulation(kind, context=384, tokens=384)
    requests = [simulation.submit(text(seed, 30), reply=300) for seed in range(3)]
    assert len(simulation.step()) == 3
    simulation.settle()
    assert simulation.scheduler.pauses >= 2
    for request in requests:
        assert request.tokens[30:] == continuation(request.tokens[:30], 300)


@pytest.mark.parametrize("kind", KINDS)
def test_simultaneous_requests_compute_their_prefix_once(kind):
    simulation = Simulation(kind, parallel=8)
    requests = [simulation.submit(text(0, 1000) + text(seed, 20)) for seed in range(1, 9)]
    simulation.settle()
    assert sorted(request.cached_tokens for request in requests) == [0] + [1000] * 7
    assert simulation.computed.total() == 1000 + 8 * 20


def test_an_urgent_request_hurries_the_one_that_computes_its_prefix():
    simulation = Simulation()
    simulation.submit(text(0, 3000))
    simulation.step()
    rival = simulation.submit(text(1, 1500))
    urgent = simulation.submit(text(0, 1000) + text(2, 10), priority=1)
    simulation.settle()
    assert simulation.finished[:2] == [urgent, rival]
    assert urgent.cached_tokens == 1000


def test_a_follower_goes_on_when_its_leader_is_cancelled():
    simulation = Simulation("hybrid")
    leader, follower = (simulation.submit(text(0, 1000) + text(seed, 20)) for seed in (1, 2))
    done = simulation.step()[leader]
    simulation.scheduler.remove(leader)
    simulation.settle()
    assert (simulation.finished, follower.cached_tokens) == ([follower], done)


def test_scoring_a_prompt_computes_all_of_it_within_the_outputs_of_a_batch():
    simulation = Simulation()
    simulation.serve(text(0, 100))
    scored = simulation.serve(text(0, 100), reply=0, scores_prompt=True)
    assert simulation.computed[scored] == 100


@pytest.mark.parametrize("kind", KINDS)
def test_a_cached_prompt_can_be_saved_while_a_long_reply_holds_the_only_seat(kind):
    simulation = Simulation(kind, parallel=1)
    reply = simulation.submit(text(0, 100), reply=500, system_tokens=70)
    while not reply.has_started_reply:
        simulation.step()
    simulation.submit(text(1, 10), reply=0)
    saving = simulation.submit(text(0, 70), reply=0, in_background=True)
    simulation.step()
    assert simulation.finished == [saving]


def chunk(tokens, start=0):
    return [Span([0] * tokens, start, [])]


def test_chunks_follow_the_measured_speed_between_their_bounds():
    pacer = Pacer(most=512, efficient=64, alone_seconds=0.4, seconds_per_token=0.01)
    assert (pacer.allowance(0, 0), pacer.allowance(2, 0)) == (64, 32)
    pacer.record(chunk(100), 0.2)
    assert (pacer.allowance(0, 0), pacer.allowance(2, 0)) == (192, 48)
    pacer.record(chunk(2), 0.2)  # mostly the fixed cost of a step
    assert pacer.allowance(0, 0) == 192
    pacer.record(chunk(500), 0.01)
    assert (pacer.allowance(0, 0), pacer.allowance(2, 0)) == (512, 510)


def test_a_slow_model_gets_chunks_that_are_less_than_efficient():
    pacer = Pacer(most=512, efficient=512, alone_seconds=0.4, seconds_per_token=0.001)
    assert pacer.allowance(0, 0) == 512
    pacer.record(chunk(512), 8)
    assert (pacer.allowance(0, 0), pacer.allowance(1, 0)) == (96, 16)
    pacer.record(chunk(96), 1000)
    assert pacer.allowance(0, 0) == 16


def test_the_pace_of_a_shallow_prompt_is_not_taken_for_that_of_a_deep_one():
    pacer = Pacer(most=512, efficient=64, alone_seconds=0.5, seconds_per_token=1.0, doubling_depth=4096)
    pacer.record(chunk(512), 0.5)
    assert (pacer.allowance(0, 0), pacer.allowance(0, 3 * 4096)) == (512, 128)
    pacer.record(chunk(128, start=3 * 4096), 0.5)
    assert pacer.allowance(0, 0) == 512


@pytest.mark.parametrize(("remaining", "first"), [(5, 5), (512, 512), (520, 272), (1024, 512), (1100, 368)])
def test_a_prompt_is_cut_into_even_chunks(remaining, first):
    assert even_chunk(remaining, 512) == first
