"""The OpenAPI document is complete and accurate, and `/docs` needs no network."""

import re

import pytest

from testing import fuzzing
from testing.servers import ServerProcess

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def document(http):
    return http.get("/openapi.json").json()


@pytest.mark.slow
def test_every_operation_succeeds_with_its_example(http, document):
    """They run in page order, with the ids that earlier ones returned. Destructive ones go last."""
    operations = [
        (method, path, operation)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]
    operations.sort(key=lambda item: (item[0] == "delete", "/events" in item[1]))
    labels = {"project": "the docs", "revision": "first"}
    created_ids = {}
    for method, path, operation in operations:
        body = operation.get("requestBody", {}).get("content", {}).get("application/json")
        assert body is None or "example" in body, path
        url = path.format(id=created_ids.get(path.split("/{")[0]), **labels)
        query = labels if path == "/v1/diagnose" else {}
        response = http.request(method, url, json=body and body["example"], params=query)
        assert response.is_success, (method, path, response.text)
        if location := response.headers.get("location"):
            collection, _, resource_id = location.rpartition("/")
            if collection not in created_ids or path == "/v1/tune":  # its job has a model as well
                created_ids[collection] = resource_id
    assert len(operations) > 20


def test_every_field_parameter_and_operation_is_described(document):
    models = document["components"]["schemas"]
    schemas = {  # Pydantic leaves out a description that the field's model has too
        f"{name}.{field}": models.get(schema.get("$ref", "").split("/")[-1], {}) | schema
        for name, model in models.items()
        for field, schema in model.get("properties", {}).items()
    }
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            schemas[f"{method} {path}"] = operation
            schemas |= {
                f"{path}?{parameter['name']}": parameter
                for parameter in operation.get("parameters", [])
            }
    assert [name for name, schema in schemas.items() if not schema.get("description")] == []


def test_docs_page_loads_only_local_files(http):
    urls = re.findall(r'(?:src|href)="([^"]+)"', http.get("/docs").text)
    assert len(urls) >= 2
    assert all(url.startswith("/docs/") and http.get(url).status_code == 200 for url in urls)


@pytest.mark.slow
def test_fuzzed_requests_get_no_server_error_and_responses_match_the_schema(tmp_path):
    """`benchmarks.reliability.fuzz` is the long run."""
    with ServerProcess(tmp_path, **fuzzing.SMALL_LIMITS) as server:
        options = ("--seed", 1, "--max-examples", 8, "--phases", "fuzzing")
        process, requests = fuzzing.run_schemathesis(server, *options)
    assert process.returncode == 0, process.stdout + process.stderr
    assert len(requests) > 100
