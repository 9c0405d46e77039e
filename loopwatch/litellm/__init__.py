"""The callback for a LiteLLM proxy: `callbacks: loopwatch.litellm.proxy_handler` under `litellm_settings`."""

from loopwatch.litellm.handler import ProxyHandler

__all__ = ["ProxyHandler", "proxy_handler"]

proxy_handler = ProxyHandler()
