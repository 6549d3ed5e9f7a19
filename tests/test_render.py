"""These tests check templates, BOS and tools, on a tokenizer that keeps every character."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from asyncrl.config.env import EnvSettings
from asyncrl.config.task import DataSettings
from asyncrl.tasks.data.render import Renderer
from asyncrl.tasks.envs.dialect import Dialect, Reply
from asyncrl.tasks.envs.tools import tool_schemas

TURNS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
WITH_TOOLS = "{% if tools %}Use <tool_call> for {{ tools | tojson }}{% endif %}" + TURNS
CHAT = [{"role": "user", "content": "Hi"}]


def renderer_with(template, adds_bos=False, tools=(), marks=(), **settings):
    specials = ["<s>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>", "<|tool|>", *marks]
    symbols = specials + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        extra_special_tokens=specials,
        chat_template=template,
    )
    return Renderer(tokenizer, DataSettings(train="unused", **settings), list(tools))


def rendered(renderer, prompt, row=None):
    tokens = renderer.encode_prompts([renderer.text(prompt, row or {})])[0]
    return renderer.tokenizer.decode(tokens)


TEMPLATED = "<|user|>Hi<|end|>\n<|assistant|>"


@pytest.mark.parametrize("prompt", ["Hi", CHAT, TEMPLATED, "<s>" + TEMPLATED, "<s><s>" + TEMPLATED])
@pytest.mark.parametrize(
    ("template", "adds_bos"),
    [("{{ bos_token }}" + TURNS, True), ("{{ bos_token }}" + TURNS, False), (TURNS, True)],
)
def test_exactly_one_bos(prompt, template, adds_bos):
    assert rendered(renderer_with(template, adds_bos), prompt) == "<s>" + TEMPLATED


def test_no_bos_for_a_model_without_and_no_template_if_there_is_none():
    assert rendered(renderer_with(TURNS), "Hi") == TEMPLATED
    assert rendered(renderer_with(None, adds_bos=True), "Hi") == "<s>Hi"
    assert rendered(renderer_with(TURNS, chat_template="none"), "Hi") == "Hi"


def test_a_system_prompt_and_a_prompt_template():
    template = "{{ content }} ({{ level }})"
    renderer = renderer_with(TURNS, system_prompt="Be brief.", prompt_template=template)
    expected = "<|system|>Be brief.<|end|>\n<|user|>{{ 1 }} (2)<|end|>\n<|assistant|>"
    assert rendered(renderer, "{{ 1 }}", {"level": 2}) == expected
    own = [{"role": "system", "content": "Mine."}, *CHAT]
    assert rendered(renderer, own, {"level": 2}).startswith(
        "<|system|>Mine.<|end|>\n<|user|>Hi (2)"
    )
    with pytest.raises(ValueError, match="templated already"):
        rendered(renderer, TEMPLATED)


def test_an_observation_is_cut_and_cannot_end_its_turn():
    renderer = renderer_with(TURNS)
    said = [{"role": "tool", "content": renderer.as_plain_text("a<|e<|end|>nd|>bcdefg", limit=4)}]
    after_stop = Dialect(renderer).ids_after(Reply(), 1, said, [])
    assert renderer.tokenizer.decode(after_stop) == "\n<|tool|>abcd<|end|>\n<|assistant|>"
    assert Dialect(renderer).ids_after(Reply(), 50, said, []) == [1, *after_stop]


@pytest.fixture
def tools(tmp_path):
    (tmp_path / "t.py").write_text(
        "def add(a: int, b=1):\n    return a + b\n"
        'def shout(text: str):\n    """Shout.\n\n    Args:\n        text: What to.\n    """\n'
    )
    return tool_schemas(EnvSettings(tools=[f"{tmp_path / 't.py'}:{x}" for x in ("add", "shout")]))


def test_tools_are_described_by_the_template_or_else_by_us(tools):
    assert tools[0]["function"]["parameters"]["required"] == ["a"]
    assert tools[1]["function"]["parameters"]["properties"]["text"]["description"] == "What to."
    own, ours = (renderer_with(template, tools=tools) for template in (WITH_TOOLS, TURNS))
    assert rendered(own, "Hi").startswith('Use <tool_call> for [{"type": "function"')
    assert rendered(ours, "Hi").startswith("<|system|>You can call these functions")
