import anthropic
import openai
import pytest

from pillion.engine import Engine
from pillion.engine.text import Generation
from tests.support.serving import Puppet, serving, wait_until


@pytest.fixture(scope="session")
def engine(tiny_model, shared_data, tmp_path_factory):
    """Random weights, one token per byte, and a template that knows tools and reasoning."""
    template = (shared_data / "templates" / "Qwen-Qwen3-0.6B.jinja").read_text(encoding="utf-8")
    settings = {"threads": 1, "context": 2048, "parallel": 2, "queue": 2, "state_dir": tmp_path_factory.mktemp("state")}
    with Engine(tiny_model(layers=1), chat_template=template, **settings) as engine:
        yield engine


@pytest.fixture(scope="session")
def server(engine):
    with serving(engine, alias="tiny") as server:
        yield server


@pytest.fixture
def model(engine, monkeypatch):
    """Scripts the replies of `engine`, and records what it was asked."""
    puppet, step, generate = Puppet(engine), Generation.step, engine.generate

    def recording(prompt, options):
        puppet.asked.append((prompt, options))
        return generate(prompt, options)

    monkeypatch.setattr(Generation, "step", lambda self, row, _: step(self, puppet.logits(len(self.tokens), row)))
    monkeypatch.setattr(engine, "generate", recording)
    yield puppet
    puppet.release()
    wait_until(lambda: not engine.status().requests)


# Strict validation holds every reply to the vendor's own types.
@pytest.fixture(scope="session")
def openai_client(server):
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="-", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture(scope="session")
def anthropic_client(server):
    with anthropic.Anthropic(
        base_url=server.url, api_key="-", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client
