"""Recipes: one short function for each model family, which turns a file's header into a graph."""

from collections.abc import Callable

from pillion.engine.errors import ModelError
from pillion.engine.graph import Graph, Node
from pillion.engine.model import ModelFile
from pillion.engine.model.header import quoted
from pillion.engine.recipes.gemma3 import gemma3
from pillion.engine.recipes.gemma4 import gemma4
from pillion.engine.recipes.granite import granite
from pillion.engine.recipes.keys import Keys
from pillion.engine.recipes.llama import llama
from pillion.engine.recipes.qwen import qwen2, qwen3
from pillion.engine.recipes.qwen35 import qwen35
from pillion.engine.recipes.scope import Scope
from pillion.engine.recipes.weights import Weights

RECIPES: dict[str, Callable[[Scope], Node]] = {
    "gemma3": gemma3,
    "gemma4": gemma4,
    "granite": granite,
    "granitemoe": granite,
    "llama": llama,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3moe": qwen3,
    "qwen35": qwen35,
    "qwen35moe": qwen35,
}


def build_graph(file: ModelFile) -> Graph:
    """The file's graph, with every shape checked. Whatever the recipe does not account for is a `ModelError`."""
    if file.architecture not in RECIPES:
        raise ModelError(
            f"{file.path.name} has the architecture {quoted(file.architecture)}; Pillion runs {', '.join(RECIPES)}"
        )
    if not file.tensors:
        raise ModelError(f"{file.path.name} holds a vocabulary but no weights")
    try:
        model = Scope(Keys.of_file(file.metadata, file.architecture), Weights(dict(file.tensors)))
        graph = Graph(RECIPES[file.architecture](model), model.keys.count("context_length"))
        model.keys.refuse_unread()
        model.weights.refuse_untaken()
    except ModelError as error:
        raise ModelError(f"cannot run {file.path.name}: {error}") from None
    return graph
