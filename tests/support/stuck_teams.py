"""Real teams and threads whose model reads from a script. Each function is one run."""

import itertools
import json
from contextlib import contextmanager

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import MagenticOneGroupChat, RoundRobinGroupChat, SelectorGroupChat
from autogen_ext.models.openai import OpenAIChatCompletionClient
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

from loopwatch.demo.local_server import json_server
from tests.support.story import new_id

MODEL = "gpt-4o-mini-2024-07-18"
PARAPHRASES = [
    "I think the announcement is in good shape. Once we have the final approval, we can move forward and publish it.",
    "Agreed, the draft looks good to me and it is ready. We just need to confirm the final approval before we publish.",
    "That sounds right. The draft is ready on my side, so let me know as soon as the approval is confirmed.",
    "Yes, the announcement looks ready to me. As soon as the final approval is confirmed, we can publish.",
    "Agreed. The draft is in good shape, so we just need the final approval before we move forward.",
    "The announcement is ready on my side. Let me know once we have the approval, and we can publish it.",
    "That sounds good to me. Once the final approval is confirmed, we can move forward and publish the draft.",
    "I think the draft is ready. We just need to confirm the approval, and we can publish the announcement.",
    "Yes, it looks good. As soon as we have the final approval, we can move forward.",
    "Agreed, the announcement is in good shape. Let me know as soon as the final approval is confirmed.",
    "The draft looks ready to me, so we just need the approval before we publish it.",
]
QUERIES = [" ".join(words) for words in itertools.permutations(["refund", "policy", "damaged", "parcels"])]


def new_words(count=15):
    return " ".join(new_id(8).translate(str.maketrans("0123456789", "ghijklmnop")) for _ in range(count))


@contextmanager
def model(reply):
    """`reply` is given the last message, and returns a text or the arguments of a search."""

    def answer(path, request):
        said = reply(request["messages"][-1])
        call = {
            "id": f"call_{new_id()}",
            "type": "function",
            "function": {"name": "search", "arguments": json.dumps(said)},
        }
        message = {"content": said} if isinstance(said, str) else {"tool_calls": [call]}
        choice = {"index": 0, "message": {"role": "assistant"} | message, "finish_reason": "stop"}
        usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
        return {"id": f"chatcmpl-{new_id()}", "model": MODEL, "choices": [choice], "usage": usage}

    with json_server(answer) as address:
        yield {"model": MODEL, "base_url": address, "api_key": "unused"}


def search(query: str) -> str:
    """Search the knowledge base."""
    return "No articles matched your search."


def ledger(speaker):
    answers = {"is_request_satisfied": False, "is_in_loop": False, "is_progress_being_made": True}
    answers |= {"next_speaker": speaker, "instruction_or_question": f"Please {new_words(6)}"}
    return json.dumps({name: {"reason": new_words(), "answer": answer} for name, answer in answers.items()})


async def talk(kind, speakers, is_stuck):
    names = ["writer", "reviewer", "publisher"][:speakers]
    lines, turns = itertools.cycle(PARAPHRASES), itertools.cycle(names)

    def moderate(last):
        if kind == "selector":
            return next(turns)
        return ledger(next(turns)) if "pure JSON" in last["content"] else new_words()

    with model(lambda last: next(lines) if is_stuck else new_words()) as members, model(moderate) as moderator:
        agents = [AssistantAgent(name, OpenAIChatCompletionClient(**members)) for name in names]
        client, limit = OpenAIChatCompletionClient(**moderator), {"max_turns": len(PARAPHRASES)}
        team = {
            "round_robin": lambda: RoundRobinGroupChat(agents, **limit),
            "selector": lambda: SelectorGroupChat(agents, client, allow_repeated_speaker=True, **limit),
            "magentic": lambda: MagenticOneGroupChat(agents, client, **limit),
        }[kind]()
        await team.run(task="Get the launch announcement published.")


async def search_in_turns():
    queries = iter(QUERIES)
    with model(lambda last: {"query": next(queries)}) as options:
        client = OpenAIChatCompletionClient(**options)
        agents = [AssistantAgent(name, client, tools=[search]) for name in ("researcher", "librarian")]
        await RoundRobinGroupChat(agents, max_turns=12).run(task="Find our refund policy.")


async def ask_again():
    with model(lambda last: "We have none." if last["role"] == "tool" else {"query": QUERIES[0]}) as options:
        agent = create_agent(ChatOpenAI(**options), [search], checkpointer=InMemorySaver())
        for _ in range(6):
            agent.invoke({"messages": [("user", "Show me the refund policy.")]}, {"configurable": {"thread_id": "ann"}})
