"""`/v1/responses` with the `openai` package, the OpenAI Agents SDK and Pydantic AI, as they come."""

import json
import urllib.request

import agents
import anyio
import openai
import pydantic
import pydantic_ai
import pytest
from mcp_support import daemon
from openai.types.responses import Response, ResponseStreamEvent
from serving import CITY, TOOLS, user

pytestmark = pytest.mark.offline

SCRIPT = [
    {"when": "Paris", "call": "get_weather", "arguments": {"city": "Paris"}, "text": "It is {results}"},
    {"when": "5 minutes", "call": "set_timer", "arguments": {"minutes": 5}},
    {"when": "I live in Oslo", "text": '{"city": "Oslo"}'},
    {"when": "moved to Rome", "call": "final_result", "arguments": {"city": "Rome"}},
    {"when": "slowly", "text": "word " * 100, "word_ms": 100},
]
PARIS = "What is the weather in Paris?"
BOTH = "Get the weather in Paris, and set a timer for 5 minutes."
FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]


class Place(pydantic.BaseModel):
    city: str


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"17 C in {city}"


def serve(folder, *flags):
    (folder / "script.json").write_text(json.dumps(SCRIPT))
    return daemon(folder, "--script", folder / "script.json", *flags)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The libraries find the daemon through the environment, and are told to contact nobody else."""
    with serve(tmp_path_factory.mktemp("responses")) as served, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", f"{served.url}/v1")
        patch.setenv("OPENAI_API_KEY", "none")
        patch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
        patch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")
        agents.set_tracing_disabled(True)
        yield served


@pytest.fixture(scope="module")
def create(served):
    return lambda said, **fields: served.openai.responses.create(model="any", input=said, **fields)


def calls(response):
    return [
        (item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"
    ]


def result(call, output):
    return {"type": "function_call_output", "call_id": call.call_id, "output": output}


def raw_events(served, **body):
    with urllib.request.urlopen(
        f"{served.url}/v1/responses", json.dumps(body | {"stream": True}).encode()
    ) as reply:
        frames = [frame.split("\ndata: ") for frame in reply.read().decode().split("\n\n")[:-1]]
    events = [json.loads(data) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def test_the_agents_sdk_runs_a_tool_and_reads_a_typed_answer(served):
    agent = agents.Agent(name="Helper", instructions="Be brief.", tools=[agents.function_tool(get_weather)])

    async def run():
        first = await agents.Runner.run(agent, PARIS)
        assert first.final_output == "It is 17 C in Paris"
        assert first.context_wrapper.usage.requests == 2
        second = await agents.Runner.run(agent, [*first.to_input_list(), user("Thanks")])
        assert second.final_output == "You said: Thanks"

        streamed = agents.Runner.run_streamed(agent, PARIS, auto_previous_response_id=True)
        events = [
            event.data async for event in streamed.stream_events() if event.type == "raw_response_event"
        ]
        pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert len(pieces) > 3 and "".join(pieces) == streamed.final_output == first.final_output

        typed = await agents.Runner.run(agent.clone(output_type=Place), "I live in Oslo")
        assert typed.final_output == Place(city="Oslo")

    anyio.run(run)


def test_pydantic_ai_runs_a_tool_and_reads_a_typed_answer(served):
    async def run():
        agent = pydantic_ai.Agent("openai:shortlist", instructions="Be brief.", tools=[get_weather])
        assert agent.model.base_url == f"{served.url}/v1/"
        first = await agent.run(PARIS)
        assert first.output == "It is 17 C in Paris"
        assert first.response.provider_response_id.startswith("resp_")
        assert (await agent.run("Thanks", message_history=first.all_messages())).output == "You said: Thanks"
        async with agent.run_stream(PARIS) as streamed:
            assert await streamed.get_output() == first.output
        assert (await agent.run("I moved to Rome", output_type=Place)).output == Place(city="Rome")
        native = await agent.run("I live in Oslo", output_type=pydantic_ai.NativeOutput(Place))
        assert native.output == Place(city="Oslo")

    anyio.run(run)


def test_results_pair_with_their_calls_whether_the_history_is_sent_or_stored(create):
    first = create(BOTH, tools=FUNCTIONS)
    assert calls(first) == [("get_weather", {"city": "Paris"}), ("set_timer", {"minutes": 5})]
    assert first.usage.input_tokens == first.shortlist["prompt_tokens"] > 0
    weather, timer = first.output
    results = [result(timer, [{"type": "input_text", "text": "ticking"}]), result(weather, "sunny")]
    thought = {"type": "reasoning", "id": "rs_1", "summary": []}
    sent = create([user(BOTH), thought, *first.output, *results], tools=FUNCTIONS)
    stored = create(results, tools=FUNCTIONS, previous_response_id=first.id)
    assert sent.output_text == stored.output_text == "It is sunny ticking"
    assert sent.usage.input_tokens == stored.usage.input_tokens


def test_instructions_are_read_but_not_carried_over(create):
    plain, instructed = create("Hi"), create("Hi", instructions="Be brief. " * 40)
    assert instructed.usage.input_tokens == plain.usage.input_tokens + 100
    later = [
        create("Bye", previous_response_id=earlier.id).usage.input_tokens for earlier in (plain, instructed)
    ]
    assert later[0] == later[1] > create("Bye").usage.input_tokens


def test_the_store_is_bounded_and_can_be_declined(create):
    def is_stored(response):
        try:
            return bool(create("Bye", previous_response_id=response.id, store=False))
        except openai.BadRequestError as error:
            assert error.code == "previous_response_not_found"
            return False

    assert not is_stored(create("Hi", store=False))
    large = [{"role": "system", "content": "x" * (3 << 20)}, user("Hi")]
    responses = [create(large) for _ in range(3)]
    assert [is_stored(response) for response in responses] == [False, True, True]
    assert not is_stored(create(large, previous_response_id=responses[-1].id))


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        ({"input": "Hi"}, "content_part.added output_text.delta output_text.done content_part.done"),
        ({"input": PARIS, "tools": FUNCTIONS}, "function_call_arguments.delta function_call_arguments.done"),
    ],
)
def test_events_come_in_order_and_fit_openai_s_own_types(served, fields, kinds):
    events = raw_events(served, **fields)
    expected = f"created in_progress output_item.added {kinds} output_item.done completed".split()
    assert list(dict.fromkeys(event["type"].removeprefix("response.") for event in events)) == expected
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert Response.model_validate(events[-1]["response"]).output[0].id == events[2]["item"]["id"]


def test_the_stream_helper_gathers_several_calls(served):
    with served.openai.responses.stream(model="any", input=BOTH, tools=FUNCTIONS) as stream:
        deltas = [event for event in stream if event.type == "response.function_call_arguments.delta"]
        assert [name for name, _ in calls(stream.get_final_response())] == ["get_weather", "set_timer"]
    assert [(delta.output_index, delta.snapshot) for delta in deltas] == [
        (0, '{"city":"Paris"}'),
        (1, '{"minutes":5}'),
    ]


def test_a_reply_that_is_cut_off_is_incomplete(served, create):
    cut = create("Hi", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert cut.output_text.strip() == "You said:"
    assert raw_events(served, input="Hi", max_output_tokens=2)[-1]["type"] == "response.incomplete"


def test_a_stream_that_fails_says_why(tmp_path):
    with serve(tmp_path, "--timeout", 1.5) as served:
        with pytest.raises(openai.APIError, match="deadline"):
            list(served.openai.responses.create(model="any", input="slowly", stream=True))
        *_, error, failed = raw_events(served, input="slowly")
    assert (error["code"], failed["response"]["status"]) == ("deadline_exceeded", "failed")


def test_tool_choice_is_kept_in_both_of_openai_s_protocols(served, create):
    lock = {"type": "function", "name": "lock_door"}
    assert calls(create("Hi", tools=FUNCTIONS, tool_choice=lock)) == [("lock_door", {})]
    assert not calls(create(PARIS, tools=FUNCTIONS, tool_choice="none"))
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [lock]}
    only = create("What is the weather?", tools=FUNCTIONS, tool_choice=allowed)
    assert (calls(only), only.shortlist["catalog_tools"]) == ([("lock_door", {})], 1)
    assert not calls(create(PARIS, tools=FUNCTIONS, tool_choice=allowed | {"mode": "auto", "tools": []}))

    nested = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    reply = served.openai.chat.completions.create(
        model="", messages=[user("Hi")], tools=TOOLS, tool_choice=nested
    )
    assert (reply.choices[0].finish_reason, reply.shortlist["catalog_tools"]) == ("stop", 2)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": []}, "`input` is empty"),
        ({"input": 5}, "`input` must be text or an array"),
        ({"input": ["Hi"]}, r"input\[0\]: an item must be an object"),
        ({"input": [user("Hi"), {"type": "item_reference", "id": "a"}]}, r"input\[1\].*item_reference"),
        ({"input": [user([{"type": "input_image", "image_url": "data:,"}])]}, r"input\[0\].*input_image"),
        ({"input": [{"type": "function_call"}]}, r"input\[0\]: a tool call needs a `name`"),
        ({"instructions": ["Hi"]}, "`instructions` must be text"),
        ({"conversation": "conv_1"}, "`conversation` is not supported"),
        ({"background": True}, "`background` is not supported"),
        (
            {"text": {"format": {"type": "json_schema", "json_schema": {"schema": CITY}}}},
            "`text.format` needs",
        ),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        (
            {
                "tools": FUNCTIONS,
                "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "fly"}]},
            },
            "`allowed_tools` names .*fly",
        ),
    ],
)
def test_what_cannot_be_served_is_named(create, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        create("Hi", extra_body=fields)
