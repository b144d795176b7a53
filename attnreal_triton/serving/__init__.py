"""The vLLM plug-in. Only `hooks` imports vLLM, so the rest runs and is tested without it."""
