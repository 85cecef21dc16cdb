import argparse
import sys

from repertory.demo import main

parser = argparse.ArgumentParser(prog="python -m repertory.demo")
parser.add_argument("--model", help="such as openai:gpt-5-mini; without it, a scripted stand-in")
sys.exit(main(parser.parse_args().model))
