"""A finished reply in one line, for a terminal or a log. It holds counts and times, and none of the text."""

from pillion.engine import Outcome


def describe(outcome: Outcome) -> str:
    seconds = outcome.timings
    computed = outcome.prompt_tokens - outcome.cached_tokens
    cached = f" ({outcome.cached_tokens} cached)" if outcome.cached_tokens else ""
    cut = ", cut off at the token limit" if outcome.finish_reason == "length" else ""
    return (
        f"prompt: {outcome.prompt_tokens} tokens{cached}{_pace(computed, seconds.prefill)}; "
        f"reply: {outcome.completion_tokens} tokens{_pace(outcome.completion_tokens, seconds.decode)}{cut}"
    )


def _pace(tokens: int, seconds: float) -> str:
    return f" in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s" if tokens and seconds else ""
