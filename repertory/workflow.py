"""What the functions of a `Workflow` use, beside `Workflow` and `END` themselves."""

from repertory.actors.workflow.asks import Ask, Reply
from repertory.actors.workflow.functions import Action
from repertory.codecs.workflow import Change, Edge, Graph, Node, Visit

__all__ = ["Action", "Ask", "Change", "Edge", "Graph", "Node", "Reply", "Visit"]
