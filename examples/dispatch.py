"""Classify many reviews side by side. After a crash, only the unfinished ones go on."""

import tempfile

from repertory import ActorSystem, Agent
from repertory.patterns import Dispatch
from repertory.testing import FunctionModel

# A scripted stand-in. With a key, write model="openai:gpt-5-mini".
model = FunctionModel(lambda request: "negative" if "broke" in request.messages[-1].text else "positive")
judge = Agent("judge", model=model, instructions="Say whether the review is positive or negative.")
batch = Dispatch("batch", judge, max_concurrency=8, on_error="keep")

if __name__ == "__main__":
    reviews = ["Lovely kettle.", "It broke in a week.", "Boils fast."]
    with tempfile.TemporaryDirectory() as folder, ActorSystem(folder, [batch]) as system:
        answers = system.ref(batch, "monday").ask(reviews).get().output
    for review, answer in zip(reviews, answers, strict=True):
        print(f"{review} {answer.error or answer.output}")
