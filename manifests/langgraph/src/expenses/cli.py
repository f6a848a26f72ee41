"""`expenses submit CLAIM TEXT...`, and in a later run `expenses decide CLAIM approved`."""

import argparse
import os
import sys
from pathlib import Path

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from expenses.graph import build_graph

STATE = Path(os.environ.get("STATE_DIR", "state"))


def parse_arguments():
    parser = argparse.ArgumentParser(prog="expenses")
    commands = parser.add_subparsers(dest="command", required=True)
    submit, decide = commands.add_parser("submit"), commands.add_parser("decide")
    submit.add_argument("claim")
    submit.add_argument("text", nargs="+")
    decide.add_argument("claim")
    decide.add_argument("decision", choices=["approved", "declined"])
    return parser.parse_args()


def main():
    asked = parse_arguments()
    thread = {"configurable": {"thread_id": asked.claim}}
    STATE.mkdir(parents=True, exist_ok=True)
    with SqliteSaver.from_conn_string(str(STATE / "checkpoints.sqlite")) as checkpointer:
        graph = build_graph(checkpointer)
        if asked.command == "submit":
            state = graph.invoke({"messages": [("user", "\n".join(asked.text))]}, thread)
            print(f"{asked.claim} waits for a decision. {state['__interrupt__'][0].value}")
        elif graph.get_state(thread).next:
            state = graph.invoke(Command(resume=asked.decision), thread)
            print(f"{asked.claim}: {state['messages'][-1].text}")
        else:
            sys.exit(f"{asked.claim} is not waiting for a decision.")
