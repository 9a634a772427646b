"""A LangGraph agent, in this process. Needs: pip install langgraph langchain-openai

pentagym eval examples/agents/langgraph_agent.py --model NAME --base-url URL
"""

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import pentagym as pg


def multiply(a: int, b: int) -> int:
    """Multiply two integers."""
    return a * b


def build(model: ChatOpenAI):
    async def think(state: MessagesState) -> dict:
        return {"messages": await model.bind_tools([multiply]).ainvoke(state["messages"])}

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode([multiply]))
    graph.add_edge(START, "think").add_edge("tools", "think")
    return graph.add_conditional_edges("think", tools_condition).compile()


async def harness(episode: pg.Episode) -> None:
    async with episode.connect(max_turns=6) as link:
        agent = build(ChatOpenAI(model="any", base_url=link.base_url, api_key=link.api_key))
        state = await agent.ainvoke({"messages": episode.task.prompt})
        link.output = state["messages"][-1].content


env = pg.Environment(
    [
        {"prompt": f"What is {n} x 389? Reply with the number.", "answer": n * 389}
        for n in range(101, 121)
    ],
    harness=harness,
    reward=pg.reward.exact_match,
)
