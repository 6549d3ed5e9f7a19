"""These chat templates were written for the tests. Each has one family's format of tool calls."""

from dataclasses import dataclass

MARKS = [
    *("<|eot_id|>", "<|eom_id|>", "<|python_tag|>", "</s>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *("<|start|>", "<|channel|>", "<|message|>", "<|call|>", "<|return|>"),
]
TOOLS = "{% if tools %}<|system|>Tools: {{ tools | tojson }}<|end|>{% endif %}"
SAID = "<|{{ m.role }}|>{{ m.content }}"
JSON = "{{ c.function | tojson }}"
ARGUMENTS = "{{ c.function.arguments | tojson }}"


def template_of(call, end="<|end|>", said=SAID, opening="<|assistant|>"):
    """Write each message as `said`, then each of its calls `c` as `call`, and then `end`."""
    calls = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    messages = "{% for m in messages %}" + said + calls + end + "{% endfor %}"
    return TOOLS + messages + "{% if add_generation_prompt %}" + opening + "{% endif %}"


def refusing(condition, message):
    return "{% if " + condition + " %}{{ raise_exception('" + message + "') }}{% endif %}"


@dataclass(frozen=True)
class Family:
    template: str
    call: str  # With this turn the model calls add(a=2, note="7").
    answer: str = "Nine<|end|>"


WRITTEN = '{"a": 2, "note": "7"}'
NAMED = '{"name": "add", "arguments": ' + WRITTEN + "}"
XML = (
    "<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for key, x in c.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ x }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
XML_CALL = (
    "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n"
    "<parameter=note>\n7\n</parameter>\n</function>\n</tool_call>"
)
HARMONY = """
{%- set last = namespace(name=none) -%}
{%- if tools -%}<|start|>developer<|message|>
    {%- for t in tools %}{{ t.function.name + ': ' + t.function.description }}{% endfor %}<|end|>
{%- endif -%}
{%- for m in messages -%}
    {%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
    {%- endif -%}
    {%- if m.tool_calls -%}
        {%- set c = m.tool_calls[0] %}{% set last.name = c.function.name -%}
        <|start|>assistant<|channel|>commentary to=functions.{{ last.name }} json<|message|>
        {{- c.function.arguments | tojson }}<|call|>
    {%- elif m.role == 'tool' -%}
        {{- '' if last.name else raise_exception('A result must follow a call.') -}}
        <|start|>functions.{{ last.name }}<|message|>{{ m.content }}<|end|>
    {%- elif m.role == 'assistant' -%}
        <|start|>assistant<|channel|>final<|message|>{{ m.content }}
        {{- '<|return|>' if loop.last else '<|end|>' }}
    {%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt %}<|start|>assistant{% endif -%}
"""
FAMILIES = {
    "hermes": Family(
        template_of(f"<tool_call>\n{JSON}\n</tool_call>"),
        f"<tool_call>\n{NAMED}\n</tool_call><|end|>",
    ),
    "llama": Family(
        template_of(
            refusing("loop.index > 1", "One call at a time.")
            + '<|python_tag|>{"name": "{{ c.function.name }}", "parameters": '
            + ARGUMENTS
            + " }",
            end="{{ '<|eom_id|>' if m.tool_calls else '<|eot_id|>' }}",
        ),
        '<|python_tag|>{"name": "add", "parameters": ' + WRITTEN + " }<|eom_id|>",
        "Nine<|eot_id|>",
    ),
    "xml": Family(
        template_of(
            XML,
            said="<|{{ m.role }}|>{% if m.role == 'assistant' %}"
            "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
            opening="<|assistant|><think>",
        ),
        f"Hm.</think>{XML_CALL}<|end|>",
        "So.</think>Nine<|end|>",
    ),
    "mistral-list": Family(
        template_of(
            refusing("c.id | length != 9", "An id has nine characters.")
            + "{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
            + "{{ dict(c.function, id=c.id) | tojson }}{{ ']' if loop.last else '' }}",
            said=refusing("m.role == 'tool' and m.tool_call_id | length != 9", "Nine characters.")
            + "<|{{ m.role }}|>{{ m.tool_call_id }}{{ m.content }}",
            end="</s>",
        ),
        f'[TOOL_CALLS][{NAMED[:-1]}, "id": "aB3dE6gH9"}}]</s>',
        "Nine</s>",
    ),
    "mistral-args": Family(
        template_of("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments }}", "</s>"),
        f"[TOOL_CALLS]add[ARGS]{WRITTEN}</s>",
        "Nine</s>",
    ),
    "harmony": Family(
        HARMONY,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.add json<|message|>{WRITTEN}<|call|>",
        "<|channel|>final<|message|>Nine<|return|>",
    ),
    "no-tools": Family(
        template_of("").removeprefix(TOOLS), f"<tool_call>{NAMED}</tool_call><|end|>"
    ),
}
