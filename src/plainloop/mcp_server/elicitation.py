"""The user's confirmations and questions, as elicitations.

A newer client gets them as the call's result, and calls again with the answers. An older one is
asked while its call is open.
"""

from collections.abc import Mapping
from typing import Any

from mcp import MCPError, types
from mcp.server import ServerRequestContext

from plainloop.messages import Json
from plainloop.service import forms


def forms_to_elicit(context: ServerRequestContext[Any], view: Json) -> dict[str, Json]:
    """Give the items that this client can put to its user, by the key of their answers."""
    capabilities = context.session.client_capabilities
    offered = capabilities.elicitation if capabilities else None
    if offered is None or (offered.url is not None and offered.form is None):
        return {}
    items = forms.items_for_user(view)
    return {f"{item['kind']}:{item['id']}": item for item in items if item["kind"] in forms.SCHEMAS}


def input_required(run_id: str, items: dict[str, Json]) -> types.InputRequiredResult:
    """Ask for the answers. The state is only the run's id, so any server can take them."""
    requests: dict[str, Any] = {
        key: types.ElicitRequest(
            params=types.ElicitRequestFormParams(
                message=forms.prompt_for(item), requested_schema=forms.SCHEMAS[item["kind"]]
            )
        )
        for key, item in items.items()
    }
    return types.InputRequiredResult(input_requests=requests, request_state=run_id)


async def elicit_live(context: ServerRequestContext[Any], items: dict[str, Json]) -> forms.Answers:
    responses = {}
    for key, item in items.items():
        try:
            responses[key] = await context.session.elicit_form(
                forms.prompt_for(item),
                forms.SCHEMAS[item["kind"]],
                related_request_id=context.request_id,
            )
        except MCPError:  # the item stays open
            break
    return read_responses(responses)


def read_responses(responses: Mapping[str, object]) -> forms.Answers:
    """Read the user's choices. A form that they only closed decides nothing."""
    answers = forms.Answers()
    for key, response in responses.items():
        kind, _, item_id = key.partition(":")
        if kind not in forms.SCHEMAS or not isinstance(response, types.ElicitResult):
            continue
        if response.action == "accept":
            answers.add_form(kind, item_id, response.content)
        elif response.action == "decline":
            answers.deny.append(item_id)
    return answers
