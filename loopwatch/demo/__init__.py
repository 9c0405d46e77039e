"""`loopwatch demo`: the whole product on real AutoGen agents, with no key and no network."""
