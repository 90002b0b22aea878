"""A stand-in for a model, behind as much of Anthropic's, OpenAI's and Google's APIs as the clients need."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Protocol

from lab import Json


@dataclass
class Step:
    """The model runs `before`, and then calls the tool whose name has both `server` and `tool` in it."""

    server: str
    tool: str
    arguments: Json = field(default_factory=dict)
    before: Callable[[], None] = lambda: None


@dataclass
class Call:
    id: str
    tool: str
    arguments: Json


class Api(Protocol):
    def tools(self, request: Json) -> dict[str, Json]:
        """The tools that the client offers, by name."""

    def results(self, request: Json) -> list[object]:
        """What the calls so far have returned."""

    def events(self, call: Call | None) -> Iterator[Json]:
        """The stream that makes this call, or else ends the conversation."""


class Anthropic:
    def tools(self, request: Json) -> dict[str, Json]:
        return {tool["name"]: tool for tool in request.get("tools", [])}

    def results(self, request: Json) -> list[object]:
        contents = [message["content"] for message in request["messages"] if isinstance(message["content"], list)]
        return [block.get("content") for content in contents for block in content if block["type"] == "tool_result"]

    def events(self, call: Call | None) -> Iterator[Json]:
        usage = {"input_tokens": 1, "output_tokens": 1}
        block: Json = {"type": "text", "text": ""}
        delta = {"type": "text_delta", "text": "Done."}
        if call:
            block = {"type": "tool_use", "id": call.id, "name": call.tool, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}
        message = {"type": "message", "role": "assistant", "model": "mock", "content": [], "usage": usage}
        yield {"type": "message_start", "message": {"id": f"msg_{call.id if call else 'end'}", **message}}
        yield {"type": "content_block_start", "index": 0, "content_block": block}
        yield {"type": "content_block_delta", "index": 0, "delta": delta}
        yield {"type": "content_block_stop", "index": 0}
        yield {"type": "message_delta", "delta": {"stop_reason": "tool_use" if call else "end_turn"}, "usage": usage}
        yield {"type": "message_stop"}


class OpenAi:
    """The Responses API. A server's tools come as one namespace, and are named `NAMESPACE/TOOL` here."""

    def tools(self, request: Json) -> dict[str, Json]:
        groups = [group for group in request.get("tools", []) if group["type"] == "namespace"]
        return {f"{group['name']}/{tool['name']}": tool for group in groups for tool in group["tools"]}

    def results(self, request: Json) -> list[object]:
        return [item["output"] for item in request["input"] if item.get("type") == "function_call_output"]

    def events(self, call: Call | None) -> Iterator[Json]:
        item: Json = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
        if call:
            namespace, name = call.tool.split("/")
            item = {"type": "function_call", "call_id": call.id, "namespace": namespace, "name": name}
            item["arguments"] = json.dumps(call.arguments)
        yield {"type": "response.created", "response": {"id": "response"}}
        yield {"type": "response.output_item.done", "item": item}
        yield {"type": "response.completed", "response": {"id": "response"}}


class Google:
    def tools(self, request: Json) -> dict[str, Json]:
        groups = request.get("tools", [])
        return {tool["name"]: tool for group in groups for tool in group.get("functionDeclarations", [])}

    def results(self, request: Json) -> list[object]:
        parts = [part for content in request["contents"] for part in content["parts"]]
        return [part["functionResponse"]["response"] for part in parts if "functionResponse" in part]

    def events(self, call: Call | None) -> Iterator[Json]:
        part = {"functionCall": {"name": call.tool, "args": call.arguments}} if call else {"text": "Done."}
        yield {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}


APIS: dict[str, Api] = {"/messages": Anthropic(), "/responses": OpenAi(), ":streamGenerateContent": Google()}


class Model(ThreadingHTTPServer):
    """Plays a script, and keeps the tools that it was first offered and the results that it was last given."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.begin([])

    def begin(self, script: list[Step]) -> None:
        self.script = script
        self.tools: dict[str, Json] = {}
        self.results: list[str] = []

    def next_call(self, api: Api, request: Json) -> Call | None:
        offered = api.tools(request)
        # Clients also ask for titles and summaries, and offer no tools then.
        if not offered:
            return None
        servers = {step.server for step in self.script}
        self.tools = self.tools or {name: tool for name, tool in offered.items() if any(s in name for s in servers)}
        self.results = [json.dumps(result) for result in api.results(request)]
        if len(self.results) >= len(self.script):
            return None
        step = self.script[len(self.results)]
        step.before()
        tool = next((name for name in self.tools if step.server in name and name.endswith(step.tool)), None)
        return Call(f"call_{len(self.results)}", tool, step.arguments) if tool else None


class Handler(BaseHTTPRequestHandler):
    server: Model

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        path = self.path.partition("?")[0]
        api = next((api for ending, api in APIS.items() if path.endswith(ending)), None)
        if api is None:
            return self.send_error(404)
        call = self.server.next_call(api, json.loads(body))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in api.events(call):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def log_message(self, format: str, *args: object) -> None:
        pass
