"""A chat model's reply, taken apart into its reasoning, its content and its calls."""
