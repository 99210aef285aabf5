"""Time transformers' `generate`, on padded batches of requests with similar output lengths."""

import torch
from timing import argument_parser, time_generation
from transformers import AutoModelForCausalLM

BATCH = 32


def main():
    arguments = argument_parser(__doc__).parse_args()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

    def generate(requests):
        requests, produced = sorted(requests, key=lambda request: request["max_tokens"]), 0
        for first in range(0, len(requests), BATCH):
            batch = requests[first : first + BATCH]
            prompts = [torch.tensor(request["prompt"]) for request in batch]
            ids = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, padding_side="left")
            longest = batch[-1]["max_tokens"]
            lengths = {"min_new_tokens": longest, "max_new_tokens": longest}
            output = model.generate(ids.clamp(min=0), attention_mask=ids >= 0, **lengths)
            produced += sum(min(r["max_tokens"], output.shape[1] - ids.shape[1]) for r in batch)
        return produced

    time_generation(generate, arguments.requests)


if __name__ == "__main__":
    main()
