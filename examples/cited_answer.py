"""One agent answers with citations and another checks them, until the answer can be trusted."""

import json
import tempfile

from repertory import ActorSystem, Agent, GeneratorVerifier
from repertory.patterns import Citation
from repertory.testing import ScriptedModel

POLICY = "[returns] Unused goods may be returned within 30 days. [sale] Sale goods are final."

# In production: model="openai:gpt-5-mini"
drafts = [
    {"output": "Yes, within 30 days.", "confidence": 0.9, "citations": [{"source": "returns"}]},
    {"output": "No, sale goods are final.", "confidence": 0.95, "citations": [{"source": "sale"}]},
]
reviews = [
    {"approved": False, "confidence": 0.2, "feedback": "The coat was on sale."},
    {"approved": True, "confidence": 0.9, "feedback": "Supported."},
]
writer = Agent(
    "writer",
    model=ScriptedModel(map(json.dumps, drafts)),
    instructions=f"Answer from this policy: {POLICY}\nReply in JSON with output, confidence (0 to 1) "
    "and citations, each with source and quote.",
)
checker = Agent(
    "checker",
    model=ScriptedModel(map(json.dumps, reviews)),
    instructions=f"Check an answer against this policy: {POLICY}\nReply in JSON with approved, "
    "confidence (0 to 1) and feedback.",
)


def draft_prompt(question: str, feedback: str | None) -> str:
    return question if feedback is None else f"Answer again. The reviewer said: {feedback}"


def review_prompt(question: str, draft: str, citations: list[Citation]) -> str:
    return f"Question: {question}\nAnswer: {draft}\nCites: {', '.join(each.source for each in citations)}"


answers = GeneratorVerifier(
    "answers", draft=writer, review=checker, draft_prompt=draft_prompt, review_prompt=review_prompt
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ActorSystem(folder, [answers]) as system:
        answer = (
            system.ref(answers, "coat").ask("Can I return a coat that I bought in the sale?").get().output
        )
        print(answer)
        assert answer.trusted and answer.citations == [Citation("sale")]
