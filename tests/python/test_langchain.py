"""LangChain's OpenAI and Ollama models against the daemon."""

import openai
import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import BaseModel
from serving import TOOLS, daemon

PARIS = HumanMessage("What is the weather in Paris?")


class Place(BaseModel):
    """The place that the user names."""

    city: str


@pytest.fixture(scope="module")
def url():
    with daemon() as url:
        yield url


@pytest.fixture(scope="module")
def models(url):
    return {
        "openai": ChatOpenAI(model="any", base_url=f"{url}/v1", api_key="dummy", max_completion_tokens=60),
        "ollama": ChatOllama(model="any", base_url=url, num_predict=60),
    }


@pytest.mark.parametrize("protocol", ["openai", "ollama"])
def test_the_loop_runs_from_a_stream(models, protocol):
    model = models[protocol].bind_tools(TOOLS)
    first, *rest = model.stream([PARIS])
    message = sum(rest, first)
    (call,) = message.tool_calls
    assert (call["name"], call["args"]) == ("get_weather", {"city": "Paris"})
    answer = model.invoke([PARIS, message, ToolMessage("17 C", tool_call_id=call["id"])])
    assert "17" in answer.content and not answer.tool_calls
    assert answer.usage_metadata["output_tokens"] > 0


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(models, method):
    model = models["openai"].with_structured_output(Place, method=method)
    assert model.invoke("I live in Oslo.") in (Place(city="Oslo"), Place(city="Oslo, Norway"))


def test_any_forces_a_call_and_the_token_limit_holds(models):
    assert models["openai"].bind_tools(TOOLS, tool_choice="any").invoke("Hello!").tool_calls
    cut = models["openai"].invoke("Count from 1 to 30.", max_completion_tokens=3)
    assert cut.usage_metadata["output_tokens"] == 3


def test_a_call_that_failed_to_parse_can_be_replayed(models):
    broken = AIMessage(
        "", invalid_tool_calls=[{"name": "get_weather", "args": '{"ci', "id": "1", "error": None}]
    )
    history = [PARIS, broken, ToolMessage("bad arguments", tool_call_id="1"), HumanMessage("Lock the door.")]
    assert [call["name"] for call in models["openai"].bind_tools(TOOLS).invoke(history).tool_calls] == [
        "lock_door"
    ]


def test_embeddings_take_text_and_explain_token_ids(url):
    model = OpenAIEmbeddings(base_url=f"{url}/v1", api_key="dummy", check_embedding_ctx_length=False)
    assert len(model.embed_query("hello")) == 384
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
        model.client.create(model="any", input=[[15339]])
