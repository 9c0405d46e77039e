"""Builds one run for each cause of `agent_loop`."""

from tests.support.story import Story, new_id

QUESTIONS = [
    "refund policy",
    "refund policy rules",
    "rules refund policy",
    "policy rules",
    "policy refund",
    "the refund",
]
THANKS = {"writer": "Thank you, that is all from me!", "reviewer": "You are welcome, nothing more here!"}
REPEATED_PASSAGE = "I will check the order again. "


def reworded_call(story):
    for question in [*QUESTIONS, "the refund rules"]:
        story.call("search", {"query": f"find {question} for late parcels"})
    return story.finish()


def _take_turns(story, agents, turns, act):
    """Each agent has a prompt of its own, and an agent span for each of its turns."""
    prompts = {agent: list(story.prompt) for agent in agents}
    for turn in range(turns):
        story.agent, other = agents[turn % 2], agents[1 - turn % 2]
        story.prompt, story.root, story.began = prompts[story.agent], new_id(16), story.now
        act(other, prompts[other])
        story.end()
    return story


def handoff_cycle(story, turns=8, agents=("billing", "tech")):
    return _take_turns(story, agents, turns, lambda other, _: story.call(f"transfer_to_{other}", {}, "Transferred."))


def chat_circle(story, turns=10, lines=THANKS):
    def speak(other, heard):
        story.answer(lines[story.agent])
        heard.append({"role": "user", "name": story.agent, "parts": [{"type": "text", "content": lines[story.agent]}]})

    return _take_turns(story, list(lines), turns, speak)


def recursion(story):
    for manner in ("", "now", "today", "please", "again"):
        task = f"research the history of the refund policy for late parcels and write a report {manner}"
        story.ask("delegate", {"task": task})
        story.prompt = []
        story.user(task)
    return story


def context_lost(story):
    for _ in range(4):
        for number, name in enumerate(("a.py", "b.py", "c.py", "d.py"), 1):
            story.tokens = 1000 * number
            story.call("read_file", {"path": name}, f"The source of {name}.")
        story.user("Summarize the conversation.").answer("I was reading the files.")
        story.prompt = story.prompt[:1]
    return story


def no_new_information(story):
    pages = [
        " ".join(f"{word}{letter}" for letter in "abcdefghijklmnopqrst" for word in (name, "is")) for name in "xyz"
    ]
    for n in range(15):
        story.call(("click", "click", "scroll")[n % 3], {"index": n}, pages[min(n, 2)])
    return story.finish()


def repeated_text(story, passage=REPEATED_PASSAGE):
    return story.answer("Let me see. " + passage * 400).end()


def empty_response(story):
    for _ in range(5):
        story.think()
        story.prompt.pop()
        story.spans[-1].attributes["gen_ai.response.finish_reasons"] = ["content_filter"]
    return story.end()


def model_error(story, tries=10, error="429 Too Many Requests"):
    for _ in range(tries):
        story.think(error=error)
        story.now += 2 * 10**9
    return story.end()


CIRCLES = [
    reworded_call,
    handoff_cycle,
    recursion,
    chat_circle,
    context_lost,
    repeated_text,
    empty_response,
    model_error,
    no_new_information,
]


def all_circles():
    """Each in a service that is named for its cause."""
    return [circle(Story(circle.__name__)) for circle in CIRCLES]
