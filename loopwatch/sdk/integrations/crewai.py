"""CrewAI. Its instrumentor traces agents and tools, and leaves model calls to the client's."""

from loopwatch.sdk.integrations.integration import Integration

CREWAI = Integration(
    "CrewAI",
    "crewai",
    "crewai",
    "openinference.instrumentation.crewai:CrewAIInstrumentor",
    tuple(f"crewai.agent.core:Agent.{name}" for name in ("execute_task", "aexecute_task", "kickoff", "kickoff_async")),
)
