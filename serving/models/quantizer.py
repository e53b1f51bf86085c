"""Runs llama.cpp's quantizer: `quantizer.py SOURCE TARGET FILE_TYPE`.

As a separate process it can be interrupted, and its process-global log can be parsed for progress.
"""

import os
import signal
import sys

import llama_cpp


def quantize_model(source: str, target: str, file_type: str) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for the C call to end
    llama_cpp.llama_log_set(llama_cpp.llama_log_callback(0), None)  # a null callback logs to standard error
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = int(file_type)
    return int(llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), options))


if __name__ == "__main__":
    sys.exit(quantize_model(*sys.argv[1:]))
