"""The OpenAPI description, made from the same types that check the requests."""

import re
from importlib import metadata

import msgspec

from plainloop.messages import Json
from plainloop.web.context import Endpoint, RequestContext

_PLACE = "#/components/schemas/{name}"
_TEXT = {"schema": {"type": "string"}}


async def describe(context: RequestContext) -> Json:
    endpoints = context.app.endpoints
    types = list(dict.fromkeys(t for each in endpoints for t in (each.takes, each.gives) if t))
    references, schemas = msgspec.json.schema_components(types, ref_template=_PLACE)
    content = {
        shape: {"application/json": {"schema": reference}}
        for shape, reference in zip(types, references, strict=True)
    }
    paths: dict[str, Json] = {}
    for each in endpoints:
        path = each.path.replace(":path", "")
        parameters = [
            {"name": name, "in": "path", "required": True} | _TEXT
            for name in re.findall(r"{(\w+)}", path)
        ]
        gives = content.get(each.gives, {}) | ({"text/event-stream": _TEXT} if each.streams else {})
        operation: Json = {
            "operationId": each.handler.__name__,
            "description": each.handler.__doc__,
            "tags": ["staff" if each.staff_only else "chat"],
            "parameters": parameters,
            "responses": {
                "2XX": {"description": "Success.", "content": gives},
                "default": {"description": "A refusal, with the reason in `error.message`."},
            },
        }
        if each.takes and each.method == "GET":
            fields = schemas[each.takes.__name__]["properties"].items()
            parameters += [{"name": name, "in": "query", "schema": s} for name, s in fields]
        elif each.takes:
            operation["requestBody"] = {"content": content[each.takes]}
        paths.setdefault(path, {})[each.method.lower()] = operation
    token = {"token": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": context.agent.name, "version": metadata.version("plainloop")},
        "servers": [{"url": context.request.scope.get("root_path") or "/"}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": token},
    }


ENDPOINT = Endpoint("GET", "/openapi.json", describe, staff_only=False)
