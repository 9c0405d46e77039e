import json

from hypothesis import given
from hypothesis import strategies as st

from loopwatch_collector.extract.chat_completion import as_chat_completion
from loopwatch_collector.extract.replies import read_reply

TEXT = st.text(max_size=6)
CALL = st.fixed_dictionaries({"id": TEXT, "function": st.fixed_dictionaries({"name": TEXT, "arguments": TEXT})})
USAGE = st.none() | st.fixed_dictionaries(
    {"prompt_tokens": st.integers(0, 99), "completion_tokens": st.integers(0, 99)},
    optional={"prompt_tokens_details": st.fixed_dictionaries({"cached_tokens": st.integers(0, 99)})},
)


def completions(content, call, choices):
    optional = {"name": TEXT, "content": st.none() | content, "tool_calls": st.none() | st.lists(call, max_size=3)}
    choice = st.fixed_dictionaries(
        {"message": st.fixed_dictionaries({"role": st.just("assistant")}, optional=optional)}
    )
    listed = st.lists(choice, min_size=choices[0], max_size=choices[1])
    return st.fixed_dictionaries({"id": TEXT, "model": TEXT, "choices": listed}, optional={"usage": USAGE})


@given(completions(TEXT, CALL, (1, 1)))
def test_the_typed_reader_and_the_general_one_agree(reply):
    assert as_chat_completion(json.dumps(reply))
    assert read_reply(json.dumps(reply)) == read_reply(reply)


ODD_CALL = st.fixed_dictionaries(
    {"function": st.fixed_dictionaries({"name": TEXT, "arguments": st.dictionaries(TEXT, TEXT, max_size=2)})},
    optional={"id": st.none()},
)


@given(completions(st.lists(st.fixed_dictionaries({"text": TEXT})) | st.just("\ud83d"), CALL | ODD_CALL, (0, 2)))
def test_a_gateways_own_shapes_are_read_too(reply):
    assert read_reply(json.dumps(reply)) == read_reply(reply)
