"""Rarer spellings of a chat request, rewritten as the usual ones before it is checked."""

from typing import Any

from batchmill.jobs.requests.errors import field_refusal, shown


def respelt(body: Any) -> Any:
    if not isinstance(body, dict):
        return body
    choice, messages = body.get("tool_choice"), body.get("messages")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        body = body | only_allowed(body.get("tools"), choice.get("allowed_tools"))
    if isinstance(messages, list) and any(map(_is_of_functions, messages)):
        body = body | {"messages": _with_tool_calls(messages)}
    return body


def only_allowed(tools: Any, allowed: Any) -> dict[str, Any]:
    """`tools` and `tool_choice` for a choice of `allowed_tools`. The model sees no others."""
    match allowed:
        case {"mode": "auto" | "required" as mode, "tools": list(listed)}:
            names = list(map(_name_of, listed))
        case _:
            reason = "of the type 'allowed_tools' needs 'tools', and a 'mode' of auto or required."
            raise field_refusal("tool_choice", reason)
    tools = tools if isinstance(tools, list) else []
    known = list(map(_name_of, tools))
    for name, tool in zip(names, listed, strict=True):
        if name is None or name not in known:
            reason = f"allows {shown(name or tool)}, which is not among the functions in 'tools'."
            raise field_refusal("tool_choice", reason)
    # A tool with no name is kept, so that its own check refuses it.
    kept = [tool for tool, name in zip(tools, known, strict=True) if name in (None, *names)]
    return {"tools": kept, "tool_choice": mode}


def _name_of(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return name
    return None


def _is_of_functions(message: Any) -> bool:
    if not isinstance(message, dict):
        return False
    return message.get("role") == "function" or message.get("function_call") is not None


def _with_tool_calls(messages: list[Any]) -> list[Any]:
    """Before tools, a message had one `function_call`, which the role `function` answered."""
    rewritten, call_id = [], None
    for index, given in enumerate(messages):
        match given:
            case {"role": "assistant", "function_call": dict(call)} if not given.get("tool_calls"):
                call_id = f"call{index:05d}"  # Mistral's templates want nine letters or digits
                calls = [{"id": call_id, "function": call}]
                rewritten.append(given | {"function_call": None, "tool_calls": calls})
            case {"role": "function"}:
                content = "" if given.get("content") is None else given["content"]
                reply = {"role": "tool", "tool_call_id": call_id, "content": content}
                rewritten.append(given | reply)
            case _:
                rewritten.append(given)
    return rewritten
