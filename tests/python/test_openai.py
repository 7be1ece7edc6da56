"""The `openai` package against the daemon, and what Home Assistant and Open WebUI send through it."""

import json
import math
import subprocess
import sys

import openai
import pytest
from serving import CITY, LOCK, ROOT, TIMER, TOOLS, WEATHER, daemon, tool, user

PARIS = [user("What is the weather in Paris?")]
TWO_CITIES = [user("What is the weather in Paris and in Rome?")]
COUNT = [user("Count from 1 to 30, with commas.")]


@pytest.fixture(scope="module")
def client():
    with daemon("--ctx", "2048") as url:
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="dummy", max_retries=0)


@pytest.fixture(scope="module")
def chat(client):
    def create(messages, **settings):
        return client.chat.completions.create(
            model="gpt-4o", messages=messages, **{"max_tokens": 60} | settings
        )

    return create


def calls(reply):
    made = reply.choices[0].message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in made]


def text(reply):
    return reply.choices[0].message.content


def answered(name, arguments, result):
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": result},
    ]


def test_the_loop_is_a_call_then_its_result_then_an_answer(chat):
    first = chat(PARIS, tools=TOOLS)
    assert (calls(first), text(first)) == ([("get_weather", {"city": "Paris"})], None)
    assert (first.model, first.choices[0].finish_reason) == ("gpt-4o", "tool_calls")
    record = first.shortlist
    assert (first.usage.prompt_tokens, record["catalog_tools"]) == (record["prompt_tokens"], 3)
    assert first.usage.total_tokens == record["prompt_tokens"] + record["completion_tokens"]

    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": '{"celsius": 17}'}
    second = chat([*PARIS, message, result], tools=TOOLS)
    assert not calls(second) and "17" in text(second)
    assert second.usage.prompt_tokens_details.cached_tokens > 100


def test_home_assistant_can_probe_the_server(client, chat):
    assert [model.id for model in client.models.list()] == [chat(PARIS, max_tokens=1).shortlist["model"]]
    probe = {"tools": [LOCK], "max_tokens": 2}
    france = [user("What is the capital of France?")]
    assert chat(france, **probe).usage.completion_tokens == 2
    assert list(chat(france, stream=True, **probe))[-1].choices[0].finish_reason == "length"


def test_home_assistant_can_read_a_streamed_call(chat):
    settings = {
        "max_tokens": 3000,
        "temperature": 0.7,
        "top_p": 1.0,
        "user": "conversation-1",
        "stream": True,
    }
    first, call, last = (
        chunk.choices[0] for chunk in chat([user("Lock the door.")], tools=TOOLS, **settings)
    )
    assert (first.delta.role, first.delta.tool_calls) == ("assistant", None)
    (made,) = call.delta.tool_calls
    assert made.id and (made.index, made.function.name, made.function.arguments) == (0, "lock_door", "{}")
    assert (last.finish_reason, last.delta.to_dict()) == ("tool_calls", {})


def test_streamed_calls_have_their_own_chunk_index_and_id(client):
    request = {
        "model": "m",
        "messages": TWO_CITIES,
        "tools": TOOLS,
        "stream_options": {"include_usage": True},
    }
    with client.chat.completions.stream(**request) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        reply = stream.get_final_completion()
    assert calls(reply) == [("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Rome"})]
    deltas = [chunk.choices[0].delta.tool_calls for chunk in chunks[:-1] if chunk.choices[0].delta.tool_calls]
    assert [[call.index for call in delta] for delta in deltas] == [[0], [1]]
    assert deltas[0][0].id != deltas[1][0].id
    assert (
        chunks[-1].choices == [] and chunks[-1].usage.prompt_tokens == chunks[-1].shortlist["prompt_tokens"]
    )


def test_tool_choice_is_enforced(chat):
    assert len(calls(chat(TWO_CITIES, tools=TOOLS, parallel_tool_calls=False))) == 1
    assert calls(chat([user("Hello!")], tools=TOOLS, tool_choice="required"))
    refused = chat(PARIS, tools=TOOLS, tool_choice="none", max_tokens=5)
    assert text(refused) and not calls(refused)
    named = chat(PARIS, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "set_timer"}})
    assert (calls(named)[0][0], named.shortlist["menu"]) == ("set_timer", ["set_timer"])
    with pytest.raises(openai.BadRequestError, match="launch"):
        chat(PARIS, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "launch"}})


def test_text_streams_in_pieces_and_ends_at_a_stop_or_the_limit(chat):
    cut = chat(COUNT, max_tokens=8)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 8)
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(COUNT, max_tokens=8, stream=True)]
    assert "".join(pieces) == text(cut) and len(pieces) > 4
    stopped = chat(COUNT, stop=text(cut)[-3:])
    assert (text(stopped), stopped.choices[0].finish_reason) == (text(cut).split(text(cut)[-3:])[0], "stop")


def test_text_follows_the_sampling_settings_and_calls_stay_greedy(chat):
    def sampled(seed):
        return text(chat([user("Write a poem.")], temperature=2.0, seed=seed, max_tokens=8))

    # Logits differ slightly between a prompt that is cached and one that is not.
    sampled(0)
    assert sampled(1) == sampled(1) != sampled(2)
    assert calls(chat(PARIS, tools=TOOLS, temperature=2.0)) == [("get_weather", {"city": "Paris"})]


def test_the_response_format_is_kept(chat):
    schema = {"type": "json_schema", "json_schema": {"name": "place", "strict": True, "schema": CITY}}
    assert json.loads(text(chat([user("I live in Oslo.")], response_format=schema))) == {"city": "Oslo"}
    free = chat([user("Give the capital of Peru as JSON.")], response_format={"type": "json_object"})
    assert isinstance(json.loads(text(free)), dict)


def test_menus_share_one_cached_copy_of_the_system_prompt(chat):
    rooms = "".join(f"Room {number} has a lamp. " for number in range(25))
    system = {"role": "system", "content": f"{rooms}Your name is Marvin."}
    routed = {"tools": TOOLS, "extra_body": {"shortlist": {"strategy": "routed"}}}
    first, second = (
        chat([system, *said], **routed) for said in (PARIS, [user("Set a timer for 5 minutes.")])
    )
    assert (first.shortlist["menu"], second.shortlist["menu"]) == (["get_weather"], ["set_timer"])
    assert second.shortlist["cached_tokens"] > first.shortlist["cached_tokens"] + 150
    assert "Marvin" in text(chat([system, user("What is your name?")], max_tokens=12))


def test_a_follow_up_keeps_its_tool_in_a_bounded_menu(chat):
    short = {"tools": TOOLS, "extra_body": {"shortlist": {"strategy": "menu", "top_k": 2}}}
    history = [
        user("Lock the door."),
        *answered("lock_door", {}, "locked"),
        {"role": "assistant", "content": "Done."},
    ]
    follow_up = user("And again in five minutes, if it rains?")
    alone, followed = (
        chat(messages, max_tokens=1, **short).shortlist["menu"]
        for messages in ([follow_up], [*history, follow_up])
    )
    assert sorted(alone) == ["get_weather", "set_timer"]
    assert "lock_door" in followed and len(followed) == 2
    assert len(chat([user("zzz qqq")], max_tokens=1, **short).shortlist["menu"]) == 2


def test_unspaced_text_finds_its_tool(chat):
    tools = [tool("a", "打开客厅的灯"), tool("b", "查询城市天气预报"), tool("c", None)]
    routed = {"shortlist": {"strategy": "routed"}}
    assert chat([user("明天的天气预报")], tools=tools, max_tokens=1, extra_body=routed).shortlist["menu"] == [
        "b"
    ]


def test_half_a_call_is_never_sent_and_is_harmless_in_history(chat):
    cut = chat(PARIS, tools=TOOLS, max_tokens=3)
    assert (calls(cut), cut.choices[0].finish_reason) == ([], "length")
    history = [
        *PARIS,
        *answered("get_weather", '{"city": "Pa', "error: bad arguments"),
        user("Lock the door."),
    ]
    assert calls(chat(history, tools=TOOLS)) == [("lock_door", {})]


def test_awkward_tools_do_not_fail_the_others(chat):
    awkward = tool(
        "note",
        None,
        body={"type": "string", "maxLength": 10**9},
        code={"type": "string", "pattern": r"(?=\d)\d+"},
        anything={},
        link={"$ref": "#/$defs/missing"},
    )
    tools = [awkward, {"type": "function", "function": {"name": "bare"}}, {"type": "web_search"}, TIMER]
    reply = chat([user("Set a timer for 5 minutes.")], tools=tools)
    assert calls(reply) == [("set_timer", {"minutes": 5})]
    assert any("web_search" in warning for warning in reply.shortlist["warnings"])


def test_a_call_that_breaks_its_schema_is_an_error_even_in_a_stream(chat):
    impossible = tool("pick", "Pick a number.", n={"type": "integer", "not": {"type": "integer"}})
    with pytest.raises(openai.UnprocessableEntityError, match="pick"):
        chat([user("Pick 3.")], tools=[impossible], tool_choice="required")
    schema = {"name": "s", "schema": CITY | {"not": {"required": ["city"]}}}
    stream = chat([user("Oslo")], response_format={"type": "json_schema", "json_schema": schema}, stream=True)
    with pytest.raises(openai.APIError, match="response format"):
        list(stream)


@pytest.mark.parametrize("stream", [False, True])
def test_what_does_not_fit_is_refused_with_both_counts(chat, stream):
    with pytest.raises(openai.BadRequestError, match=r"takes 3\d\d\d tokens.*2048") as refusal:
        chat([user("word " * 3000)], tools=[WEATHER], stream=stream)
    assert (refusal.value.code, refusal.value.type) == ("context_length_exceeded", "invalid_request_error")


def test_embeddings_are_the_same_in_both_encodings(client):
    texts = ["a dog", "a puppy", "tax law", "word " * 400]
    packed = client.embeddings.create(model="any", input=texts)
    plain = client.embeddings.create(model="any", input=texts, encoding_format="float")
    dog, puppy, tax, _ = (item.embedding for item in packed.data)
    assert dog == pytest.approx(plain.data[0].embedding, abs=1e-6)
    assert math.dist(dog, puppy) < math.dist(dog, tax)
    assert packed.shortlist["warnings"] == ["only the first 256 tokens of input 3 were read"]


def test_served_tools_keep_names_that_openai_forbids(tmp_path):
    weather = {"name": "weather.get now", "description": "Get the weather in a city.", "inputSchema": CITY}
    served = [weather | {"server": "met office"}, {"name": "weather.get now", "server": "moon"}]
    (tmp_path / "tools.json").write_text(json.dumps(served))
    with daemon("--tools", tmp_path / "tools.json") as url:
        create = openai.OpenAI(base_url=f"{url}/v1", api_key="dummy").chat.completions.create
        first = create(model="", messages=PARIS, tools=[LOCK])
        ((name, arguments),) = calls(first)
        assert (name, first.shortlist["catalog_tools"]) == ("met_office__weather.get now", 3)
        history = [*PARIS, *answered(name, json.dumps(arguments), "17 degrees")]
        second = create(model="", messages=history, tools=[LOCK], max_tokens=30)
        assert not calls(second) and "17" in text(second)

        # Open WebUI's request for a title wants text, and leaves the chat's prefix cached.
        title = create(model="", messages=[user("### Task:\nTitle this: the weather in Paris")], max_tokens=4)
        assert text(title) and title.shortlist["menu"] == []
        assert create(model="", messages=PARIS, tools=[LOCK]).shortlist["prefix"] == "warm"


def test_the_robot_example_runs(client):
    command = [sys.executable, ROOT / "examples/robot/robot.py", "--url", str(client.base_url)]
    ran = subprocess.run([*command, "How much battery is left?"], capture_output=True, text=True, check=True)
    call, spoken = ran.stdout.splitlines()[:2]
    assert "get_battery" in call and "82" in spoken
