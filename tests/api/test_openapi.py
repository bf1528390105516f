import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error

from pillion.api.server.app import create_app
from pillion.api.server.guards import Guards
from pillion.api.wire.service import Service


@pytest.fixture(scope="module")
def document(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


def test_the_document_is_valid_and_has_every_route(document):
    document.validate()
    operations = [operation for path in document.raw_schema["paths"].values() for operation in path.values()]
    assert {operation["operationId"] for operation in operations} == set(create_app(Service(), Guards()).view_functions)


def test_no_request_gets_a_server_error(document):
    @settings(max_examples=4, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(data=st.data())
    def fuzz(operation, data):
        data.draw(operation.as_strategy()).call_and_validate(checks=[not_a_server_error])

    for operation in document.get_all_operations():
        fuzz(operation.ok())
