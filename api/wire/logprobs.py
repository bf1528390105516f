"""A token's probability in the shape that OpenAI's chat API and llama-server share."""

from pillion.api.wire.bodies import Json
from pillion.engine import Logprob

LEAST_LOGPROB = -9999.0  # JSON has no infinity; this is what OpenAI sends in its place


def token_text(entry: Logprob) -> str:
    return entry.piece.decode(errors="replace")


def finite_logprob(entry: Logprob) -> float:
    return max(entry.logprob, LEAST_LOGPROB)


def logprob_entry(entry: Logprob) -> Json:
    return {**_token(entry), "top_logprobs": [_token(alternative) for alternative in entry.alternatives]}


def _token(entry: Logprob) -> Json:
    return {"id": entry.token, "token": token_text(entry), "logprob": finite_logprob(entry), "bytes": list(entry.piece)}
