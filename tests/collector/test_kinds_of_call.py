"""Built-in tools, and calls that the provider runs itself."""

import pytest

from tests.support.one_span import arguments_of, facts_of

PATCH = {"type": "update_file", "path": "a.py", "diff": "-a\n+b"}
CLICK = {"type": "click", "x": 1, "y": 2}
SEARCH = {"type": "search", "query": "otters"}


def of_responses(output, request=()):
    reply = {"id": "resp_1", "output": output}
    flattened = {"llm.input_messages.0.message.role": "user", "llm.input_messages.0.message.content": "Go"}
    attributes = {"openinference.span.kind": "LLM", "output.value": reply, "input.value": {"input": request}}
    return facts_of(attributes | flattened).model


def of_parts(*parts):
    output = [{"role": "assistant", "parts": parts}]
    return facts_of({"gen_ai.operation.name": "chat", "gen_ai.output.messages": output}).model


@pytest.mark.parametrize(
    ("name", "fields", "arguments", "output"),
    [
        ("shell", {"action": {"commands": ["ls"]}}, {"commands": ["ls"]}, [{"stdout": "a.py"}]),
        ("local_shell", {"action": {"command": ["ls"]}}, {"command": ["ls"]}, "a.py"),
        ("apply_patch", {"operation": PATCH}, PATCH, "Done"),
        ("computer", {"action": CLICK, "pending_safety_checks": []}, CLICK, {"image_url": "data:,1"}),
        ("computer", {"actions": [CLICK]}, {"actions": [CLICK]}, {"image_url": "data:,1"}),
        ("video_read", {"video_id": "v", "execution": "client"}, {"video_id": "v"}, "frames"),
    ],
)
def test_a_built_in_call_that_the_agent_runs_is_read_with_its_result(name, fields, arguments, output):
    call = {"type": f"{name}_call", "id": "item_1", "call_id": "call_1", "status": "completed", **fields}
    [request] = of_responses([{"type": "reasoning"}, call]).requests
    assert (request.name, request.call_id, request.outcome) == (name, "call_1", None)
    assert request.arguments == arguments_of(arguments)
    result = {"type": f"{name}_call_output", "call_id": "call_1", "output": output}
    [answer] = of_responses([], [{"role": "user", "content": "Go"}, call, result]).prompt.answers
    assert answer.call_id == "call_1"
    assert answer.outcome.hash


@pytest.mark.parametrize(
    ("item", "name", "arguments", "has_result", "failed"),
    [
        ({"type": "mcp_call", "name": "ask", "arguments": '{"q": 1}', "output": "2"}, "ask", {"q": 1}, True, False),
        ({"type": "mcp_call", "name": "ask", "arguments": '{"q": 1}', "error": "No"}, "ask", {"q": 1}, True, True),
        ({"type": "web_search_call", "action": SEARCH | {"sources": [1]}}, "web_search", SEARCH, False, False),
        ({"type": "web_search_call", "action": {"type": "search"}}, "web_search", None, False, False),
        (
            {"type": "file_search_call", "queries": ["a"], "results": [1]},
            "file_search",
            {"queries": ["a"]},
            True,
            False,
        ),
        (
            {"type": "code_interpreter_call", "code": "1/0", "container_id": "c", "status": "failed"},
            *("code_interpreter", {"code": "1/0"}, False, True),
        ),
    ],
)
def test_a_call_that_openai_ran_has_an_outcome(item, name, arguments, has_result, failed):
    text = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Let me see"}]}
    [request] = of_responses([text, {"id": "item_1", **item}]).requests
    assert (request.name, request.arguments) == (name, arguments_of(arguments))
    assert (request.outcome.hash is not None, request.outcome.failed) == (has_result, failed)


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (
            {"type": "server_tool_call", "server_tool_call": {"type": "code_execution", "code": "1"}},
            {"type": "server_tool_call_response", "id": "1", "server_tool_call_response": {"output": "1"}},
        ),
        (
            {"type": "server_tool_use", "input": {"code": "1"}},
            {"type": "code_execution_tool_result", "tool_use_id": "1", "content": {"stdout": "1"}},
        ),
        (
            {"type": "mcp_tool_use", "input": {"code": "1"}},
            {"type": "mcp_tool_result", "tool_use_id": "1", "content": "1"},
        ),
        (
            {"type": "server_tool_call", "args": {"code": "1"}},
            {"type": "server_tool_result", "tool_call_id": "1", "id": "2", "output": "1"},
        ),
        ({"type": "tool_call", "arguments": {"code": "1"}}, {"type": "tool_call_response", "id": "1", "result": "1"}),
        ({"executableCode": {"code": "1"}}, {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "1"}}),
    ],
)
def test_a_call_whose_result_is_in_the_same_response_has_run(call, result):
    own = {"type": "tool_call", "id": "9", "name": "lookup", "arguments": {"a": 1}}
    ran, asked = of_parts({"id": "1", "name": "code_execution", **call}, result, own).requests
    assert (ran.name, ran.arguments) == ("code_execution", arguments_of({"code": "1"}))
    assert ran.outcome.hash
    assert asked.outcome is None


def test_a_request_for_approval_and_a_list_of_tools_are_no_calls():
    approval = {"type": "mcp_approval_request", "id": "1", "name": "pay", "arguments": "{}"}
    text = {"role": "assistant", "content": "May I?"}
    assert of_responses([{"type": "mcp_list_tools", "tools": []}, approval, text]).requests == ()


@pytest.mark.parametrize(
    "fields",
    [
        {"function_call": {"name": "run", "arguments": '{"a": 1}'}},
        {"tool_calls": [{"id": "1", "type": "custom", "custom": {"name": "run", "input": '{"a": 1}'}}]},
    ],
)
def test_the_other_calls_of_a_chat_completion_are_read(fields):
    reply = {"id": "1", "model": "m", "choices": [{"message": {"role": "assistant", **fields}}]}
    [request] = facts_of({"openinference.span.kind": "LLM", "output.value": reply}).model.requests
    assert (request.name, request.arguments) == ("run", arguments_of({"a": 1}))
