"""Build decoders as ONNX files, and print their folders."""

import argparse

from tools.decoders import DECODERS, fetch

parser = argparse.ArgumentParser(prog="python -m tools.decoders", description=__doc__)
parser.add_argument("names", nargs="+", choices=DECODERS)
for name in parser.parse_args().names:
    print(fetch(name), flush=True)
