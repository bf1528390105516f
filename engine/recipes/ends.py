"""The two ends of every model: from a token to the residual stream, and from the stream to logits."""

from pillion.engine.graph import Activation, Embedding, Node
from pillion.engine.recipes.scope import Scope, scaled


def embed(model: Scope) -> Embedding:
    weights = model.weights
    rows = weights.peek("token_embd.weight").rows
    table = weights.matrix("token_embd.weight", model.keys.count("embedding_length"), rows)
    if "output.weight" not in weights:
        weights.put("output.weight", table)
    return Embedding(table)


def logits(model: Scope, x: Node, embedding: Embedding, *, before: float = 1, after: float = 1) -> Node:
    """after * output(norm(before * x)), with one logit for each row of the embedding."""
    folded = 1 if "output.bias" in model.weights else after
    normed = model.norm("output_norm", x, before=before, after=folded)
    return scaled(model.linear("output", normed, embedding.table.rows), after / folded)


def capped_logits(model: Scope, x: Node, embedding: Embedding) -> Node:
    if cap := model.keys.factor("final_logit_softcapping"):
        return Activation(logits(model, x, embedding, after=1 / cap), "tanh") * cap
    return logits(model, x, embedding)
