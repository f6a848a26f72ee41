"""The model assesses a claim with a tool. The graph then stops until a manager decides."""

import json
import os
from importlib.resources import files

from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import interrupt

INSTRUCTIONS = SystemMessage("Check the hotel claim against the allowance. Sum up in one sentence.")


@tool
def check_allowance(city: str, nights: int, amount: float) -> str:
    """Compare a hotel bill in EUR with the allowance for that city."""
    allowances = json.loads((files("expenses") / "nightly_allowances.json").read_text("utf-8"))
    if city not in allowances:
        return f"There is no allowance for {city}."
    allowed = allowances[city] * nights
    return f"{allowed:.2f} EUR is allowed, and the claim is {max(amount - allowed, 0):.2f} over."


def build_graph(checkpointer):
    model = ChatOpenAI(model=os.environ.get("MODEL", "gpt-5.4-mini")).bind_tools([check_allowance])

    def assess(state):
        return {"messages": [model.invoke([INSTRUCTIONS, *state["messages"]])]}

    def decide(state):
        assessment = state["messages"][-1].text
        decision = interrupt(assessment)
        return {"messages": [AIMessage(f"{decision.capitalize()}. {assessment}")]}

    graph = StateGraph(MessagesState)
    graph.add_node("assess", assess)
    graph.add_node("tools", ToolNode([check_allowance]))
    graph.add_node("decide", decide)
    graph.add_edge(START, "assess")
    graph.add_conditional_edges("assess", tools_condition, {"tools": "tools", END: "decide"})
    graph.add_edge("tools", "assess")
    return graph.compile(checkpointer=checkpointer)
