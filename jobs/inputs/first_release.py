"""The requests that the first release runs rightly. A job with any other has the second format.

Its worker would fail such a line for good, where a later one that shares the queue would answer it.
"""

import re
from typing import Any

import orjson

_URLS = frozenset({"/v1/chat/completions", "/v1/completions"})
# These lists are history: a new field is never added to them.
_FORMAT_FIELDS = frozenset({"response_format", "structured_outputs", "guided_json", "tools"})
_FIELDS = _FORMAT_FIELDS.union(
    """
    model messages prompt n best_of seed max_tokens max_completion_tokens min_tokens stop
    stop_token_ids ignore_eos logit_bias repetition_penalty frequency_penalty presence_penalty
    temperature min_p top_k top_p mirostat mirostat_mode mirostat_tau mirostat_eta
    truncate_prompt_tokens add_special_tokens include_stop_str_in_output skip_special_tokens
    return_token_ids guided_regex guided_choice guided_grammar echo logprobs top_logprobs
    tool_choice parallel_tool_calls documents chat_template_kwargs add_generation_prompt
    continue_final_message user metadata store stream stream_options service_tier
    safety_identifier prediction prompt_cache_key prompt_cache_options prompt_cache_retention
    request_id priority cache_salt guided_decoding_backend use_beam_search early_stopping
    length_penalty typical_p top_a tfs bad_words logits_processors spaces_between_special_tokens
    return_tokens_as_token_ids modalities verbosity include_reasoning functions function_call suffix
    """.split()  # noqa: SIM905
)
_MESSAGE_FIELDS = frozenset(
    {"role", "content", "name", "refusal", "reasoning", "reasoning_content", "tool_calls"}
    | {"tool_call_id", "annotations", "cache_control", "images"}
)
_CALL_FIELDS = frozenset({"id", "type", "index", "function"})
_FUNCTION_FIELDS = frozenset({"name", "arguments", "parsed_arguments"})
# What may have made it refuse a schema. A schema may be JSON text, so its quotes may be escaped.
_LATER_SCHEMA = re.compile(
    rb'"(?:propertyNames|patternProperties|uniqueItems|not|oneOf|if|contains|dependencies'
    rb'|dependent(?:Required|Schemas)|unevaluated(?:Items|Properties))\\?":'
    rb'|"format\\?": ?\\?"(?!(?:date-time|date|time|duration|email|hostname|ipv[46]|uuid|uri)\\?")'
    rb'|\(\?<?[=!]|[mM](?:ax|in)imum\\?": ?-?(?:\d{16}|[\d.]+e\+?\d\d)'
    rb'|"disable_additional_properties":true'
)


def is_beyond_first_release(url: str, body: dict[str, Any]) -> bool:
    """`body` has been checked already."""
    if url not in _URLS or _has_more(body, _FIELDS) or body.get("include_reasoning") is False:
        return True
    if any(map(_is_later_message, body.get("messages") or ())):
        return True
    if _FORMAT_FIELDS.isdisjoint(body):
        return False
    match body:
        case {"tool_choice": {"type": "allowed_tools"}}:
            return True
        case {"response_format": {"json_schema": dict(named)}} if named.get("schema") is None:
            return True
    return bool(_LATER_SCHEMA.search(orjson.dumps([body.get(name) for name in _FORMAT_FIELDS])))


def _has_more(given: dict[str, Any], known: frozenset[str]) -> bool:
    if known.issuperset(given):
        return False
    return any(given[name] is not None for name in given.keys() - known)


def _is_later_message(message: dict[str, Any]) -> bool:
    if message["role"] == "function" or _has_more(message, _MESSAGE_FIELDS):
        return True
    calls = message.get("tool_calls")
    return calls is not None and any(
        _has_more(call, _CALL_FIELDS) or _has_more(call["function"], _FUNCTION_FIELDS)
        for call in calls
    )
