import pytest
from together_kit import WAIT, Stuck, agent, paying, texts

from repertory import ActorSystem, errors
from repertory.patterns import Finding, SharedFindings
from repertory.testing import simulate


def counting(name):
    return agent(name, lambda messages: f"{name}{(len(messages) + 1) // 2}")


def run(folder, study):
    with ActorSystem(folder, [study]) as system:
        return system.ref("study/a").ask("why?").get(WAIT).output


def test_peers_take_turns_and_each_reads_every_other_finding_once(tmp_path):
    a, b, c = map(counting, "abc")
    for _ in range(2):
        result = run(tmp_path, SharedFindings("study", [a, b, c], max_cycles=2))
        assert result.findings == [Finding(name, f"{name}{n}", n) for n in (1, 2) for name in "abc"]
    assert (result.stopped_by, result.cycles) == ("max_cycles", 2)
    first, _, second = texts(b)
    assert "why?" in first and "- a (cycle 1): a1" in first
    assert "- c (cycle 1): c1\n- a (cycle 2): a2" in second and "a1" not in second and "b1" not in second


@pytest.mark.parametrize(("enough", "cycles"), [(3, 2), (6, 3)])
def test_the_predicate_stops_it_after_any_turn_also_the_last(tmp_path, enough, cycles):
    study = SharedFindings("study", [counting("a"), counting("b")], until=lambda found: len(found) >= enough)
    result = run(tmp_path, study)
    assert (len(result.findings), result.stopped_by, result.cycles) == (enough, "predicate", cycles)


def test_a_list_is_several_findings_or_none_and_the_prompt_is_replaceable(tmp_path):
    many = agent("many", lambda messages: '[{"n": 1}, {"n": 2}]', output_type=list[dict[str, int]])
    none = agent("none", lambda messages: "[]", output_type=list[str])
    study = SharedFindings(
        "study", [many, none], max_cycles=1, prompt=lambda request, unread, cycle: f"{request} {len(unread)}"
    )
    assert [each.content for each in run(tmp_path, study).findings] == [{"n": 1}, {"n": 2}]
    assert texts(none) == ["why? 2"]


def test_a_timeout_keeps_what_was_found_and_cancels_the_turn():
    async def scenario(sim):
        stuck = Stuck()
        await sim.open([SharedFindings("study", [counting("a"), agent("b", stuck.wait)], timeout=600)])
        result = (await sim.ref("study/a").ask("why?")).output
        await sim.settle()
        assert (result.findings, result.stopped_by) == ([Finding("a", "a1", 1)], "timeout")
        assert stuck.cancelled.is_set()

    simulate(scenario, 2, faults=())


def test_findings_survive_a_restart_in_each_cycle(tmp_path):
    a, paid = counting("a"), []
    study = SharedFindings(
        "study", [a, paying("b", paid)], max_cycles=2, prompt=lambda _, __, cycle: str(cycle)
    )
    with ActorSystem(tmp_path, [study]) as system:
        result = system.ref("study/a").ask("why?").get()
    for _ in range(2):
        with ActorSystem(tmp_path, [study]) as system:
            result = system.ref("study/a").approve(result.pending[0].call_id).get()
    assert [each.content for each in result.output.findings] == ["a1", "paid 1", "a2", "paid 2"]
    assert len(a.model.requests) == 2


def test_an_error_of_a_peer_or_of_the_predicate_fails_the_run(tmp_path):
    with pytest.raises(errors.AuthError):
        run(tmp_path, SharedFindings("study", [agent("a", lambda messages: errors.AuthError("no key"))]))
    with pytest.raises(errors.CallbackError, match="until of study raised IndexError"):
        run(tmp_path, SharedFindings("study", [counting("a")], until=lambda found: found[1]))


@pytest.mark.parametrize(
    "options", [{"peers": []}, {"peers": [counting("a")] * 2}, {"max_cycles": 0}, {"until": 1}]
)
def test_a_bad_study_is_refused(options):
    with pytest.raises(errors.DefinitionError):
        SharedFindings("study", **{"peers": [counting("a")], **options})
