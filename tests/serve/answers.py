"""OpenAI's own client gets from `serve` what it expects, whole and streamed."""

import concurrent.futures
import json
import math
from typing import Any

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from server import Server

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "get_weather", "parameters": CITY}}


def assert_same(got: Any, expected: Any) -> None:
    """A model's logits depend a little on the rest of its batch, so numbers only have to be close."""
    if isinstance(expected, dict):
        assert got.keys() == expected.keys(), (got, expected)
        for key in expected:
            assert_same(got[key], expected[key])
    elif isinstance(expected, list):
        for own, other in zip(got, expected, strict=True):
            assert_same(own, other)
    elif isinstance(expected, float):
        assert math.isclose(got, expected, abs_tol=2e-3), (got, expected)
    else:
        assert got == expected, (got, expected)


def visible(choice: Any) -> dict[str, Any]:
    """What a chat's choice says, less the ids of its calls, which differ between responses."""
    calls = choice.message.tool_calls or []
    assert all(call.id for call in calls) and len({call.id for call in calls}) == len(
        calls
    )
    return {
        "message": [
            choice.index,
            choice.message.role,
            choice.message.content,
            choice.finish_reason,
        ],
        "calls": [
            [call.type, call.function.name, call.function.arguments] for call in calls
        ],
        "logprobs": choice.logprobs
        and [token.model_dump() for token in choice.logprobs.content],
    }


def chat(server: Server, question: str, **settings: Any) -> Any:
    """The whole response, after a check that the client's own sum of the stream is the same."""
    request: Any = {
        "model": server.model,
        "messages": [{"role": "user", "content": question}],
        **settings,
    }
    whole = server.client.chat.completions.create(**request)
    ChatCompletion.model_validate(whole.to_dict(), strict=True)

    state: Any = ChatCompletionStreamState()
    chunks = list(
        server.client.chat.completions.create(
            **request, stream=True, stream_options={"include_usage": True}
        )
    )
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
        state.handle_chunk(chunk)
    assert len(chunks) > 4 and len({chunk.id for chunk in chunks}) == 1
    streamed = state.current_completion_snapshot
    assert_same(
        [visible(choice) for choice in streamed.choices],
        [visible(choice) for choice in whole.choices],
    )
    assert streamed.usage == whole.usage
    return whole


def complete(server: Server, **settings: Any) -> Any:
    """The whole completion, after a check that its stream adds up to the same."""
    whole = server.client.completions.create(model=server.model, **settings)
    streamed: list[dict[str, Any]] = [
        {"text": "", "logprobs": {}} for _ in whole.choices
    ]
    for chunk in server.client.completions.create(
        model=server.model, stream=True, **settings
    ):
        piece = chunk.choices[0].to_dict()
        choice = streamed[piece["index"]]
        choice.update(
            index=piece["index"],
            text=choice["text"] + piece["text"],
            finish_reason=piece["finish_reason"],
        )
        for key, values in piece["logprobs"].items():
            choice["logprobs"].setdefault(key, []).extend(values)
    assert_same(streamed, [choice.to_dict() for choice in whole.choices])
    return whole


def samples_with_logprobs(server: Server) -> None:
    whole = chat(
        server,
        "Name a river.",
        n=3,
        seed=1,
        max_completion_tokens=12,
        logprobs=True,
        top_logprobs=2,
    )
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        tokens = choice.logprobs.content
        assert (
            b"".join(bytes(token.bytes) for token in tokens).decode(errors="replace")
            == choice.message.content
        )
        assert all(len(token.top_logprobs) == 2 for token in tokens)
    assert whole.usage.completion_tokens == sum(
        len(choice.logprobs.content) for choice in whole.choices
    )


def stop_strings(server: Server) -> None:
    question = "What is the capital of France?"
    text = (
        chat(server, question, temperature=0, max_tokens=8).choices[0].message.content
    )
    choice = chat(
        server, question, temperature=0, stop=["ce is"], logprobs=True
    ).choices[0]
    assert "ce is" in text and choice.message.content == text.split("ce is")[0]
    assert choice.finish_reason == "stop"


def a_schema(server: Server) -> None:
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": "city", "strict": True, "schema": CITY},
    }
    whole = chat(
        server,
        "Give a city in Norway as JSON.",
        temperature=0,
        max_tokens=40,
        response_format=wanted,
    )
    assert json.loads(whole.choices[0].message.content).keys() == {"city"}


def tool_calls(server: Server) -> None:
    settings = {
        "tools": [WEATHER],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    choice = chat(
        server, "What is the weather in Oslo?", temperature=0, max_tokens=80, **settings
    ).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == (
        "tool_calls",
        None,
        "get_weather",
    )
    assert json.loads(call.function.arguments).keys() == {"city"}

    messages: Any = [
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "Rain."},
    ]
    assert server.client.chat.completions.create(
        model=server.model, messages=messages, max_tokens=1
    ).choices


def echo(server: Server) -> None:
    prompts = ["Tea in 東京<|im_end|> is", "One, two,"]
    scored = complete(server, prompt=prompts, echo=True, logprobs=2, max_tokens=0)
    assert [
        choice.text for choice in scored.choices
    ] == prompts and scored.usage.completion_tokens == 0

    whole = complete(
        server, prompt=prompts, echo=True, logprobs=2, max_tokens=6, n=2, seed=2
    )
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    for choice in whole.choices:
        logprobs, of_prompt = (
            choice.logprobs,
            scored.choices[choice.index // 2].logprobs,
        )
        assert logprobs.token_logprobs[0] is None and len(logprobs.tokens) > len(
            of_prompt.tokens
        )
        assert_same(
            logprobs.token_logprobs[: len(of_prompt.tokens)], of_prompt.token_logprobs
        )
        for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
            has_no_text = token.startswith("bytes:") or offset == len(choice.text)
            assert has_no_text or choice.text[offset:].startswith(token), (
                token,
                offset,
                choice.text,
            )


def errors(server: Server) -> None:
    bad_schema = {
        "type": "json_schema",
        "json_schema": {"name": "bad", "schema": {"type": "nothing"}},
    }
    cases: list[tuple[Any, int, str | None, str | None]] = [
        ({"top_p": 2}, 400, "top_p", None),
        ({"logprobs": True, "top_logprobs": 1000}, 400, "top_logprobs", None),
        ({"response_format": bad_schema}, 400, "response_format", None),
        (
            {"messages": [{"role": "user", "content": "1 " * 9000}]},
            400,
            "messages",
            "context_length_exceeded",
        ),
        ({"messages": [{"role": "user", "content": "a" * 9_000_000}]}, 413, None, None),
    ]
    for settings, *expected in cases:
        for stream in [False, True]:
            request = {
                "model": server.model,
                "messages": [{"role": "user", "content": "Hi"}],
                **settings,
            }
            try:
                server.client.chat.completions.create(**request, stream=stream)
            except openai.APIStatusError as error:
                assert [error.status_code, error.param, error.code] == expected, error
            else:
                raise AssertionError(f"{expected} was not refused")


def a_seed_among_eight_others(server: Server) -> None:
    def answer(seed: int) -> dict[str, Any]:
        messages: Any = [{"role": "user", "content": "Tell a story" + " now" * seed}]
        whole = server.client.chat.completions.create(
            model=server.model,
            messages=messages,
            seed=seed,
            max_tokens=16,
            top_p=1 - seed / 20,
            logprobs=True,
        )
        return visible(whole.choices[0])

    alone = answer(4)
    with concurrent.futures.ThreadPoolExecutor(9) as pool:
        assert_same(list(pool.map(answer, range(9)))[4], alone)


CHECKS = [
    samples_with_logprobs,
    stop_strings,
    a_schema,
    tool_calls,
    echo,
    errors,
    a_seed_among_eight_others,
]
