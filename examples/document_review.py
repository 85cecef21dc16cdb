"""An agent drafts, a person reviews, and a draft that nobody answers for three days expires."""

import tempfile
from dataclasses import dataclass, field
from datetime import timedelta

from repertory import END, ActorSystem, Agent, Workflow
from repertory.testing import ScriptedModel
from repertory.workflow import Ask, Reply

# In production: model="openai:gpt-5-mini"
writer = Agent("writer", model=ScriptedModel(["We close on Friday.", "We close on Friday at noon."]))


@dataclass
class Document:
    brief: str
    text: str = ""
    comments: list[str] = field(default_factory=list)
    outcome: str = ""


def request_draft(doc: Document) -> Ask:
    # As a member, the writer remembers its earlier drafts of this document.
    return Ask(writer, doc.comments[-1] if doc.comments else doc.brief, member="author")


def keep_draft(doc: Document, reply: Reply) -> dict[str, str]:
    return {"text": reply.output}


def notify(doc: Document, wait: str) -> None:
    print(f"Please review {doc.text!r} at https://example.com/review/{wait}")


def add_comment(doc: Document, comment: str) -> dict[str, list[str]]:
    return {"comments": [comment]}


review = Workflow("review", Document, append=["comments"])
review.ask_state("draft", request_draft, uses=[writer], join=keep_draft)
review.wait_state("read", notify)
review.state("publish", lambda: {"outcome": "published"})
review.state("expire", lambda: {"outcome": "expired"})
review.transition("draft", "read")
review.transition("read", "publish", on="approve")
review.transition("read", "draft", on="revise", action=add_comment)
review.transition("read", "expire", after=timedelta(days=3))
review.transition("publish", END)
review.transition("expire", END)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with ActorSystem(folder, [review]) as system:
            result = system.ref("review/notice").ask({"brief": "Announce the closure."}).get()

        with ActorSystem(folder, [review]) as system:  # a day and a restart later
            notice = system.ref("review/notice")
            result = notice.signal("revise", "Say when.", wait=result.wait).get()
            result = notice.signal("approve", wait=result.wait).get()
            print(result.output)
            assert result.output.outcome == "published"
