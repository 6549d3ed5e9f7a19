"""This agent uses a calculator, and replaces its chat with a summary when the chat grows long.

It knows nothing of asyncrl, and works with any server that offers OpenAI's chat completions. It
needs `pip install openai`. To train it:

    asyncrl train env.agent=examples/summarising_agent.py:solve rollout.max_new_tokens=256
"""

import json
import re

from calculator import calculate
from openai import AsyncOpenAI

CALCULATOR = {
    "type": "function",
    "function": {
        "name": "calculate",
        "description": "Add, subtract, multiply or divide two numbers.",
        "parameters": {
            "type": "object",
            "properties": {
                "left": {"type": "number"},
                "operation": {"type": "string", "enum": ["+", "-", "*", "/"]},
                "right": {"type": "number"},
            },
            "required": ["left", "operation", "right"],
        },
    },
}


async def solve(row, base_url, api_key, summarise_at=300):
    """Answer the row's question, and return 1 if the reply's last number is the row's answer."""
    messages = [{"role": "user", "content": row["prompt"]}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:

        async def ask(messages):
            return await client.chat.completions.create(
                model="any", messages=messages, tools=[CALCULATOR], max_tokens=128
            )

        summaries, completion = 0, await ask(messages)
        while (reply := completion.choices[0].message).tool_calls:
            messages += [reply, *map(result_of, reply.tool_calls)]
            if completion.usage.total_tokens > summarise_at:
                request = {"role": "user", "content": "Summarise what you have found so far."}
                summary = (await ask([*messages, request])).choices[0].message.content
                messages = [{"role": "user", "content": f"{row['prompt']}\nNotes: {summary}"}]
                summaries += 1
            completion = await ask(messages)
    numbers = re.findall(r"-?\d+", reply.content)
    return {"reward": numbers[-1:] == [str(row["answer"])], "summaries": summaries}


def result_of(call):
    try:
        result = str(calculate(**json.loads(call.function.arguments)))
    except Exception as error:  # The model chose the arguments, so it gets to see the error.
        result = f"Error: {error}"
    return {"role": "tool", "tool_call_id": call.id, "content": result}
