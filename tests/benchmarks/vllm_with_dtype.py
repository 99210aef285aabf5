"""Run the vLLM driver with another dtype than its bfloat16, which AVX2 has to emulate.

usage (in vLLM's environment): vllm_with_dtype.py DTYPE DRIVER [the driver's arguments]
"""

import runpy
import sys

if __name__ == "__main__":
    dtype, *sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0])  # sets the variables that vLLM reads as it is imported

    import vllm

    engine = vllm.LLM
    vllm.LLM = lambda model, **options: engine(model, **{**options, "dtype": dtype})
    runpy.run_path(sys.argv[0], run_name="__main__")
