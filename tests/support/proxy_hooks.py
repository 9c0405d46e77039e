"""What the LiteLLM proxy of the tests loads: keys with no database, a record of its spend, and faults on demand."""

import json
import os

from litellm.integrations.custom_logger import CustomLogger
from litellm.proxy._types import UserAPIKeyAuth


async def authenticate(request, api_key):
    """A key is `sk-ALIAS.TEAM.ANYTHING`."""
    alias, team, _ = api_key.removeprefix("sk-").split(".")
    if fault := request.headers.get("x-fault"):
        break_once(*fault.rsplit(".", 2))
    return UserAPIKeyAuth(api_key=api_key, key_alias=alias or None, team_alias=team or None)


def break_once(module, kind, method):
    owner = getattr(__import__(module, fromlist=[kind]), kind)
    working = getattr(owner, method)

    def broken(*_, **__):
        setattr(owner, method, working)
        raise RuntimeError("a planted bug")

    setattr(owner, method, broken)


class SpendRecord(CustomLogger):
    async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
        logged = kwargs["standard_logging_object"]
        with open(os.environ["SPEND_FILE"], "a") as file:
            print(json.dumps([logged["metadata"]["user_api_key_alias"], logged["response_cost"]]), file=file)


spend_record = SpendRecord()
