"""What endpoints are built from: prompts, chat templates, tools, grammars and logprobs."""
