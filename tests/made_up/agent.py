"""This agent calls tools, summarises, and runs two sub-agents at once, on a tiny random model."""

import asyncio
import json
import sys

from openai import AsyncOpenAI, AuthenticationError

TWICE = {"type": "function", "function": {"name": "twice", "parameters": {"type": "object"}}}
playing = {}  # This holds the key of each running episode, by its URL.
slow = set()  # These are the URLs of the episodes that wait for the others.


async def run(row, base_url, api_key, starts_a_program=False, slow_prompt=None):
    client = AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0)
    playing[base_url] = api_key
    if starts_a_program:
        program = await asyncio.create_subprocess_exec("sleep", "600", stderr=sys.stderr)
    try:
        refused = await refusals_of_other_keys(client, api_key)
        chat, calls = await work(client, row["prompt"])
        if row["prompt"] == slow_prompt:
            await outlast_a_step(base_url)
        summary = await say(client, [*chat, {"role": "user", "content": "w50 w51"}])
        tasks = [f"w52 {summary.content} {word}" for word in ("w53", "w54")]
        found = await asyncio.gather(*(work(client, task) for task in tasks))
        notes = " ".join(str(own[1].content) for own, _ in found)
        last = await say(client, [{"role": "user", "content": f"w55 {notes}"}])
    finally:
        del playing[base_url]
        await client.close()
        if starts_a_program:
            program.kill()
    calls += sum(count for _, count in found)
    return {"reward": len(last.content or "") % 5 + calls, "calls": calls, "refused": refused}


async def outlast_a_step(base_url):
    """Wait until the other episodes have ended, and then until they have been trained on."""
    slow.add(base_url)
    others = set(playing)
    while others & playing.keys() - slow:
        await asyncio.sleep(0.05)
    await asyncio.sleep(1.5)


async def refusals_of_other_keys(client, own_key):
    others = [key for key in playing.values() if key != own_key][:1]
    for key in others:
        try:
            await say(client.with_options(api_key=key), [{"role": "user", "content": "w1"}])
        except AuthenticationError:
            continue
        raise AssertionError("Another episode's key was accepted.")
    return len(others)


async def work(client, task):
    chat, calls = [{"role": "user", "content": task}], 0
    for _ in range(2):
        chat.append(reply := await say(client, chat))
        for call in reply.tool_calls or []:
            result = f"w{2 * json.loads(call.function.arguments)['n']}"
            chat.append({"role": "tool", "tool_call_id": call.id, "content": result})
            calls += 1
        if not reply.tool_calls:
            chat.append({"role": "user", "content": "w56"})
    return chat, calls


async def say(client, chat):
    completion = await client.chat.completions.create(
        model="gpt-4o", messages=chat, tools=[TWICE], max_tokens=8, temperature=0.2
    )
    return completion.choices[0].message
