"""Other kinds of tokenizer and chat template for the tiny models."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

HERMES_TEMPLATE = """\
{% if tools %}
<|im_start|>system
{% for tool in tools %}
{{ tool | tojson }}
{% endfor %}
Call one between <tool_call> tags.<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}
<tool_call>
{{ call.function | tojson }}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""

INSTRUCT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' %}{{ raise_exception('No system messages') }}{% endif %}"
    "[{{ message.role }}] {{ message.content | trim }}{{ eos_token }}{% endfor %}"
)


def with_hermes_template(folder, tags_are_tokens=True):
    """As Qwen's: calls go between tags, which Qwen has as tokens of their own."""
    (folder / "chat_template.jinja").write_text(HERMES_TEMPLATE)
    if tags_are_tokens:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens([AddedToken("<tool_call>"), AddedToken("</tool_call>")])
        tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def with_sentencepiece(folder):
    """As Llama 2's and Mistral's: a BOS (id 1), a space in front, and bytes for unknown text."""
    special = ["<unk>", "<s>", "</s>"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a")]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theacn"]
    pieces += ["".join(pair) for pair in merges]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(special)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": INSTRUCT_TEMPLATE}
    settings |= {"bos_token": "<s>", "eos_token": {"content": "</s>", "__type": "AddedToken"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
